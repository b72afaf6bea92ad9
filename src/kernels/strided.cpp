#include "kernels/strided.h"

#include <algorithm>
#include <cstring>
#include <span>

namespace ferry::detail {
namespace {

template <std::size_t Item>
void copy_plane(const std::byte* in, std::byte* out, Axis rows, Axis columns) {
  if (columns.in_step == Item && columns.out_step == Item) {
    for (std::uint64_t row = 0; row < rows.count; ++row) {
      std::memcpy(out + row * rows.out_step, in + row * rows.in_step, columns.count * Item);
    }
    return;
  }
  // A transpose is copied in narrow strips, so that each cache line of the input is used before eviction.
  const std::uint64_t strip = rows.count > 1 && rows.in_step < columns.in_step ? 64 / Item : columns.count;
  for (std::uint64_t first = 0; first < columns.count; first += strip) {
    const std::uint64_t last = std::min(first + strip, columns.count);
    for (std::uint64_t row = 0; row < rows.count; ++row) {
      const std::byte* from = in + row * rows.in_step;
      std::byte* to = out + row * rows.out_step;
      for (std::uint64_t column = first; column < last; ++column) {
        std::memcpy(to + column * columns.out_step, from + column * columns.in_step, Item);
      }
    }
  }
}

template <std::size_t Item>
void copy_axes(const std::byte* in, std::byte* out, std::span<const Axis> axes) {
  if (axes.size() == 2) {
    copy_plane<Item>(in, out, axes[0], axes[1]);
    return;
  }
  for (std::uint64_t i = 0; i < axes[0].count; ++i) {
    copy_axes<Item>(in + i * axes[0].in_step, out + i * axes[0].out_step, axes.subspan(1));
  }
}

}  // namespace

void strided_copy(const std::byte* in, std::byte* out, std::vector<Axis> axes, std::size_t item_size) {
  while (axes.size() < 2) axes.insert(axes.begin(), {1, 0, 0});
  // The innermost plane pairs the axis that is densest in the output with the one densest in the input.
  const auto densest = std::min_element(axes.begin(), axes.end() - 1,
                                        [](const Axis& a, const Axis& b) { return a.in_step < b.in_step; });
  std::rotate(densest, densest + 1, axes.end() - 1);
  switch (item_size) {
    case 1: copy_axes<1>(in, out, axes); break;
    case 2: copy_axes<2>(in, out, axes); break;
    case 4: copy_axes<4>(in, out, axes); break;
    case 8: copy_axes<8>(in, out, axes); break;
    default: copy_axes<16>(in, out, axes); break;
  }
}

}  // namespace ferry::detail
