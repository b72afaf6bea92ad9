// Reads the storages of one accelerator through a few pinned buffers, on any backend.
#pragma once

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "io/blob.h"
#include "kernels/strided.h"

namespace ferry::detail {

/// Makes the copies from a device to the host, which only PyTorch can do. Storages and buffers are numbered
/// in the order in which they were added. Several threads may copy at once, each to a buffer of its own, and
/// a copy has arrived when its call returns.
class DeviceCopier {
 public:
  /// A range of a storage, in bytes.
  struct Range {
    std::size_t storage;
    std::int64_t offset;
    std::int64_t size;
  };

  /// A strided view of a storage. Its offset and strides count words.
  struct View {
    std::size_t storage;
    std::size_t word_size;  ///< It is 1, 2, 4 or 8.
    std::int64_t offset;
    std::vector<std::int64_t> shape{};
    std::vector<std::int64_t> strides{};
  };

  virtual ~DeviceCopier() = default;

  /// Allocates a host buffer that lasts as long as the copier, and returns its address.
  virtual std::byte* add_buffer(std::size_t size) = 0;

  /// Copies the ranges, end to end, in one transfer. Returns false if there are several and the device has no
  /// memory left to join them in.
  virtual bool copy_ranges(std::span<const Range> ranges, std::size_t buffer) = 0;

  /// Copies the view in row-major order. Returns false if the device has no memory left to arrange it in.
  virtual bool copy_view(const View& view, std::size_t buffer) = 0;
};

/// Presents the storages as if they lay end to end in one file. Readers join their requests for neighbouring
/// ranges of a source, so small storages then share a transfer.
class DeviceSource final : public Source {
 public:
  /// This is the size of a buffer, and so the most device memory that one thread borrows.
  static constexpr std::size_t kBufferSize = std::size_t{4} << 20;

  DeviceSource(std::string name, std::unique_ptr<DeviceCopier> copier);

  /// Appends the copier's next storage, and returns its blob's offset. This also allocates the buffers, so
  /// the thread that owns the tensors should call it: each thread has its own current device, and pinning
  /// memory on a new thread would create a context on the first GPU.
  std::uint64_t add_storage(std::uint64_t size);

  void read(std::uint64_t offset, std::span<std::byte> out) const override;

  /// Reads a strided view of one storage, which the device puts in row-major order. `out` has the view's
  /// size, at most kBufferSize. Returns false if the device lacks the memory.
  [[nodiscard]] bool read_view(std::uint64_t offset, std::span<const Axis> axes, std::size_t item_size,
                               std::span<std::byte> out) const;

 private:
  class Lease;

  [[nodiscard]] std::size_t storage_at(std::uint64_t offset) const;
  [[nodiscard]] std::vector<DeviceCopier::Range> ranges_in(std::uint64_t offset, std::size_t size) const;
  /// Returns the end of what it has written.
  std::byte* transfer(std::span<const DeviceCopier::Range> ranges, std::byte* out) const;

  std::unique_ptr<DeviceCopier> copier_;
  std::vector<std::uint64_t> ends_;  ///< Where each storage ends.
  std::vector<std::byte*> buffers_;
  mutable std::mutex mutex_;
  mutable std::condition_variable returned_;
  mutable std::vector<std::size_t> idle_;
};

}  // namespace ferry::detail
