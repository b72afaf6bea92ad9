#include "io/sources/device_source.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "io/transfer/shared_transfers.h"

namespace ferry::detail {
namespace {

/// More copies than this would only queue up on the bus.
constexpr std::size_t kMaxBuffers = 4;

std::int64_t as_signed(std::uint64_t value) { return static_cast<std::int64_t>(value); }

}  // namespace

/// Holds one of the buffers, and waits for one if all are in use.
class DeviceSource::Lease {
 public:
  explicit Lease(const DeviceSource& source) : source_(source) {
    std::unique_lock lock(source.mutex_);
    source.returned_.wait(lock, [&] { return !source.idle_.empty(); });
    index_ = source.idle_.back();
    source.idle_.pop_back();
  }
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease() {
    const std::scoped_lock lock(source_.mutex_);
    source_.idle_.push_back(index_);
    source_.returned_.notify_one();
  }

  [[nodiscard]] std::size_t index() const { return index_; }
  void copy_to(std::span<std::byte> out) const {
    std::memcpy(out.data(), source_.buffers_[index_], out.size());
  }

 private:
  const DeviceSource& source_;
  std::size_t index_;
};

// A source's size is fixed, but storages are added later. Blobs keep the reads within them.
DeviceSource::DeviceSource(std::string name, std::unique_ptr<DeviceCopier> copier)
    : Source(std::move(name), std::numeric_limits<std::int64_t>::max(), Access::bulk),
      copier_(std::move(copier)) {}

std::uint64_t DeviceSource::add_storage(std::uint64_t size) {
  const std::uint64_t start = ends_.empty() ? 0 : ends_.back();
  ends_.push_back(start + size);
  while (buffers_.size() < kMaxBuffers && buffers_.size() * kBufferSize < ends_.back()) {
    buffers_.push_back(copier_->add_buffer(kBufferSize));
    idle_.push_back(buffers_.size() - 1);
  }
  return start;
}

std::size_t DeviceSource::storage_at(std::uint64_t offset) const {
  return static_cast<std::size_t>(std::ranges::upper_bound(ends_, offset) - ends_.begin());
}

std::vector<DeviceCopier::Range> DeviceSource::ranges_in(std::uint64_t offset, std::size_t size) const {
  std::vector<DeviceCopier::Range> ranges;
  const std::uint64_t end = offset + size;
  for (std::size_t storage = storage_at(offset); offset < end; ++storage) {
    const std::uint64_t start = storage == 0 ? 0 : ends_[storage - 1];
    const std::uint64_t stop = std::min(end, ends_.at(storage));
    if (stop > offset) ranges.push_back({storage, as_signed(offset - start), as_signed(stop - offset)});
    offset = stop;
  }
  return ranges;
}

std::byte* DeviceSource::transfer(std::span<const DeviceCopier::Range> ranges, std::byte* out) const {
  if (const Lease buffer(*this); copier_->copy_ranges(ranges, buffer.index())) {
    std::size_t size = 0;
    for (const DeviceCopier::Range& range : ranges) size += static_cast<std::size_t>(range.size);
    buffer.copy_to({out, size});
    return out + size;
  }
  // A job that has run out of device memory can still save, one storage at a time.
  for (const DeviceCopier::Range& range : ranges) out = transfer({&range, 1}, out);
  return out;
}

void DeviceSource::read(std::uint64_t offset, std::span<std::byte> out) const {
  std::byte* next = out.data();
  for (std::size_t done = 0; done < out.size(); done += kBufferSize) {
    const std::vector<DeviceCopier::Range> ranges =
        ranges_in(offset + done, std::min(kBufferSize, out.size() - done));
    for (std::span left(ranges); !left.empty();) {
      const auto shared = left.first(parts_in_next_transfer(left));
      next = transfer(shared, next);
      left = left.subspan(shared.size());
    }
  }
}

bool DeviceSource::read_view(std::uint64_t offset, std::span<const Axis> axes, std::size_t item_size,
                             std::span<std::byte> out) const {
  const std::size_t storage = storage_at(offset);
  offset -= storage == 0 ? 0 : ends_[storage - 1];
  // The steps are whole items. PyTorch has no integer of more than eight bytes, so larger items get an axis.
  std::size_t word = std::min<std::size_t>(item_size, 8);
  while (offset % word != 0) word /= 2;
  DeviceCopier::View view{storage, word, as_signed(offset / word)};
  for (const Axis& axis : axes) {
    view.shape.push_back(as_signed(axis.count));
    view.strides.push_back(as_signed(axis.in_step / word));
  }
  view.shape.push_back(as_signed(item_size / word));
  view.strides.push_back(1);

  const Lease buffer(*this);
  if (!copier_->copy_view(view, buffer.index())) return false;
  buffer.copy_to(out);
  return true;
}

}  // namespace ferry::detail
