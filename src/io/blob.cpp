#include "io/blob.h"

#include <algorithm>
#include <cstring>

#include "io/transfer/read_plan.h"

namespace ferry::detail {
namespace {

/// Applies `filter` to `stored`, drops the first `skip` bytes of the result, and fills `out` with the rest.
/// Either end of `out` may fall inside a unit.
void convert_part(const Filter& filter, const std::byte* stored, std::size_t skip, std::span<std::byte> out) {
  Buffer buffer;
  while (!out.empty()) {
    std::size_t units = skip == 0 ? out.size() / filter.out_unit() : 0;
    std::size_t filled = units * filter.out_unit();
    if (units != 0) {
      filter.apply(stored, out.data(), units);
    } else {
      const std::span<std::byte> unit = buffer.get(filter.out_unit());
      filter.apply(stored, unit.data(), units = 1);
      filled = std::min(out.size(), unit.size() - skip);
      std::memcpy(out.data(), unit.data() + std::exchange(skip, 0), filled);
    }
    stored += units * filter.in_unit();
    out = out.subspan(filled);
  }
}

}  // namespace

void read_range(const Blob& blob, std::uint64_t offset, std::span<std::byte> out) {
  if (out.empty()) return;
  if (!blob.filter) {
    blob.source->read(blob.offset + offset, out);
    return;
  }
  const std::size_t in_unit = blob.filter->in_unit();
  const std::size_t out_unit = blob.filter->out_unit();
  const std::size_t max_size = read_costs(*blob.source).request / in_unit * out_unit;
  Buffer buffer;
  while (!out.empty()) {
    const std::size_t skip = offset % out_unit;
    const std::size_t size = std::min(out.size(), max_size - skip);
    const std::size_t units = round_up(skip + size, out_unit) / out_unit;
    const auto stored =
        fetch(*blob.source, blob.offset + offset / out_unit * in_unit, units * in_unit, buffer);
    convert_part(*blob.filter, stored.data(), skip, out.first(size));
    offset += size;
    out = out.subspan(size);
  }
}

}  // namespace ferry::detail
