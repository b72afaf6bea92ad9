// Copies between devices and pinned buffers with LibTorch.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "io/sources/device_source.h"

namespace ferry::detail {

/// Returns a host buffer for copies to or from `device`, pinned if its backend offers that.
[[nodiscard]] at::Tensor staging_buffer(std::int64_t size, c10::Device device);

class TorchCopier final : public DeviceCopier {
 public:
  explicit TorchCopier(c10::Device device) : device_(device) {}

  void add_storage(const c10::Storage& storage) { storages_.push_back(storage); }

  std::byte* add_buffer(std::size_t size) override;
  bool copy_ranges(std::span<const Range> ranges, std::size_t buffer) override;
  bool copy_view(const View& view, std::size_t buffer) override;

 private:
  template <typename Arrange>
  bool copy(const Arrange& arrange, std::size_t buffer);

  c10::Device device_;
  std::vector<c10::Storage> storages_;
  std::vector<at::Tensor> buffers_;
};

}  // namespace ferry::detail
