#include "device_copier.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/InferenceMode.h>

#include <array>
#include <bit>

#include "bridge.h"

namespace ferry::detail {

at::Tensor staging_buffer(std::int64_t size, c10::Device device) {
  // In inference mode this would be a tensor that other threads may not write to.
  const c10::InferenceMode ordinary(false);
  try {
    const c10::DeviceGuard current(device);  // Pinning creates a context on the current device.
    return at::empty({size}, at::TensorOptions(at::kByte).pinned_memory(!device.is_cpu()));
  } catch (const c10::Error&) {
    return at::empty({size}, at::kByte);
  }
}

std::byte* TorchCopier::add_buffer(std::size_t size) {
  buffers_.push_back(staging_buffer(static_cast<std::int64_t>(size), device_));
  return static_cast<std::byte*>(buffers_.back().data_ptr());
}

template <typename Arrange>
bool TorchCopier::copy(const Arrange& arrange, std::size_t buffer) {
  at::Tensor bytes;
  try {
    bytes = arrange().view(-1).view(at::kByte);
  } catch (const c10::OutOfMemoryError&) {
    return false;
  }
  buffers_[buffer].narrow(0, 0, bytes.numel()).copy_(bytes);
  return true;
}

bool TorchCopier::copy_ranges(std::span<const Range> ranges, std::size_t buffer) {
  std::vector<at::Tensor> parts;
  for (const Range& range : ranges)
    parts.push_back(as_bytes(storages_[range.storage]).narrow(0, range.offset, range.size));
  return copy([&] { return parts.size() > 1 ? at::cat(parts) : parts.front(); }, buffer);
}

bool TorchCopier::copy_view(const View& view, std::size_t buffer) {
  constexpr std::array kWords{at::kByte, at::kShort, at::kInt, at::kLong};
  const at::Tensor bytes = as_bytes(storages_[view.storage]);
  const at::Tensor words =
      bytes.narrow(0, 0, bytes.numel() - bytes.numel() % static_cast<std::int64_t>(view.word_size))
          .view(kWords.at(static_cast<std::size_t>(std::countr_zero(view.word_size))));
  return copy([&] { return words.as_strided(view.shape, view.strides, view.offset).contiguous(); }, buffer);
}

}  // namespace ferry::detail
