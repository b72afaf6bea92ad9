// The allocations lie side by side in one mapping, which is divided into granules of 64 KiB. Each granule
// counts the live allocations that touch it, and goes back to the system when the last one is freed. So no
// lock is needed, tiny allocations share a system call, and a live allocation keeps at most two granules
// more than it needs.
#include "io/memory/host_memory.h"

#include <algorithm>
#include <atomic>
#include <new>

#include "io/memory/pages.h"
#include "io/memory/prefault.h"

namespace ferry::detail {
namespace {

constexpr std::size_t kAlignment = 64;

/// This is a multiple of the page size on every system.
constexpr std::size_t kGranule = 64 * kKiB;

std::size_t padded(std::uint64_t size) { return round_up(std::max<std::uint64_t>(size, 1), kAlignment); }

std::size_t total_size(std::span<const std::uint64_t> sizes) {
  constexpr std::uint64_t kMaxSize = std::uint64_t{1} << 60;
  std::size_t total = 0;
  for (const std::uint64_t size : sizes) {
    if (size > kMaxSize || total > kMaxSize) throw std::bad_alloc();
    total += padded(size);
  }
  return total;
}

}  // namespace

class HostArena::Region {
 public:
  struct Allocation {
    Region* region;
    std::size_t offset;
    std::size_t size;

    [[nodiscard]] std::size_t first_granule() const { return offset / kGranule; }
    [[nodiscard]] std::size_t last_granule() const { return (offset + size - 1) / kGranule; }
  };

  explicit Region(std::span<const std::uint64_t> sizes)
      : pages_(total_size(sizes)),
        prefaulter_(pages_),
        live_counts_(round_up(pages_.size(), kGranule) / kGranule),
        references_(sizes.size() + 1) {
    allocations_.reserve(sizes.size());
    std::size_t offset = 0;
    for (const std::uint64_t size : sizes) {
      allocations_.push_back({this, offset, padded(size)});
      const Allocation& added = allocations_.back();
      for (std::size_t i = added.first_granule(); i <= added.last_granule(); ++i) ++live_counts_[i];
      offset += added.size;
    }
  }

  [[nodiscard]] Allocation& allocation(std::size_t index) { return allocations_[index]; }
  [[nodiscard]] std::byte* pointer(std::size_t index) const {
    return pages_.data() + allocations_[index].offset;
  }

  void prepare(std::span<std::byte> range) {
    const std::size_t offset =
        reinterpret_cast<std::uintptr_t>(range.data()) - reinterpret_cast<std::uintptr_t>(pages_.data());
    if (offset < pages_.size()) prefaulter_.prepare(offset, std::min(range.size(), pages_.size() - offset));
  }

  void release(const Allocation& allocation) noexcept {
    // Only the granules at either end can be shared.
    std::size_t first = allocation.first_granule();
    std::size_t end = allocation.last_granule() + 1;
    if (--live_counts_[first] != 0) ++first;
    if (end - 1 != allocation.first_granule() && --live_counts_[end - 1] != 0) --end;
    if (first < end) discard(first * kGranule, (end - first) * kGranule);
    drop_reference();
  }

  void drop_reference() noexcept {
    if (--references_ == 0) delete this;
  }

 private:
  void discard(std::size_t offset, std::size_t size) noexcept {
    // Otherwise the kernel would in time rebuild a whole huge page around each live allocation.
    if (!has_holes_.exchange(true)) pages_.advise(0, pages_.size(), os::Advice::small_pages);
    pages_.advise(offset, size, os::Advice::discard);
  }

  Pages pages_;
  Prefaulter prefaulter_;
  std::vector<Allocation> allocations_;
  std::vector<std::atomic<std::uint32_t>> live_counts_;  ///< The number of live allocations in each granule.
  std::atomic<std::size_t> references_;
  std::atomic<bool> has_holes_ = false;
};

HostArena::HostArena(std::span<const std::uint64_t> sizes) : pointers_(sizes.size()), taken_(sizes.size()) {
  region_ = new Region(sizes);  // NOLINT(*-prefer-member-initializer): last, so that nothing throws after it.
  for (std::size_t i = 0; i < sizes.size(); ++i) pointers_[i] = region_->pointer(i);
}

HostArena::~HostArena() {
  for (std::size_t i = 0; i < taken_.size(); ++i) {
    if (!taken_[i]) region_->release(region_->allocation(i));
  }
  region_->drop_reference();
}

void HostArena::prepare(std::span<std::byte> range) const { region_->prepare(range); }

void* HostArena::take(std::size_t index) {
  taken_[index] = true;
  return &region_->allocation(index);
}

void HostArena::release(void* taken) noexcept {
  const auto& allocation = *static_cast<const Region::Allocation*>(taken);
  allocation.region->release(allocation);
}

}  // namespace ferry::detail
