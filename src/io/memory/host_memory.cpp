// The allocations lie side by side in one mapping, which is divided into granules of 64 KiB. Each granule
// counts the live allocations that touch it, and goes back to the system when the last one is freed. So no
// lock is needed, tiny allocations share a system call, and a live allocation keeps at most two granules
// more than it needs. Addresses go back in the same way, but in blocks of a huge page, because every hole
// costs a mapping and a process may have only some 65,000 of those.
//
// The system clears every page that it hands out, which is half the cost of a load. So a program that loads
// and drops checkpoints of one size, again and again, gets the same pages back. From its second such load on,
// freed blocks are only marked as reclaimable: the system takes them whenever it wants, without swapping.
#include "io/memory/host_memory.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <new>
#include <utility>

#include "io/memory/pages.h"
#include "io/memory/prefault.h"

namespace ferry::detail {
namespace {

constexpr std::size_t kAlignment = 64;

/// This is a multiple of the page size on every system.
constexpr std::size_t kGranule = 64 * kKiB;

/// Clearing less memory than this takes too little time to matter.
constexpr std::size_t kSmallestSpare = 64 * kMiB;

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

/// This is the size of the last region whose allocations were all freed, or 0.
std::atomic<std::size_t> last_freed_size = 0;
/// These are the pages of that region, if it was one of a series. A lock here could be held during a fork.
std::atomic<Pages*> spare_pages = nullptr;

std::unique_ptr<Pages> spare_or_new_pages(std::size_t size) {
  std::unique_ptr<Pages> spare(spare_pages.exchange(nullptr));
  if (spare && spare->size() == size) return spare;
  spare.reset();
  return std::make_unique<Pages>(size);
}

}  // namespace

/// Counts the live allocations that touch each unit of a range of memory.
class LiveCounts {
 public:
  LiveCounts(std::size_t size, std::size_t unit) : unit_(unit), counts_(round_up(size, unit) / unit) {}

  void add(std::size_t offset, std::size_t size) {
    for (std::size_t i = offset / unit_; i <= (offset + size - 1) / unit_; ++i) ++counts_[i];
  }

  /// Returns the offset and the size of the units that are now unused.
  std::pair<std::size_t, std::size_t> remove(std::size_t offset, std::size_t size) noexcept {
    // Only the units at either end can be shared.
    const std::size_t first = offset / unit_;
    const std::size_t last = (offset + size - 1) / unit_;
    const std::size_t begin = --counts_[first] == 0 ? first : first + 1;
    const std::size_t end = last != first && --counts_[last] != 0 ? last : last + 1;
    return {begin * unit_, (end - begin) * unit_};
  }

 private:
  std::size_t unit_;
  std::vector<std::atomic<std::uint32_t>> counts_;
};

class HostArena::Region {
 public:
  struct Allocation {
    Region* region;
    std::size_t offset;
    std::size_t size;
  };

  explicit Region(std::span<const std::uint64_t> sizes)
      : owner_(spare_or_new_pages(round_up(total_size(sizes), kGranule))),
        pages_(*owner_),
        is_in_series_(pages_.size() >= kSmallestSpare && last_freed_size.exchange(0) == pages_.size()),
        prefaulter_(pages_),
        granules_(pages_.size(), kGranule),
        blocks_(pages_.size(), kHugePage),
        references_(sizes.size() + 1) {
    allocations_.reserve(sizes.size());
    std::size_t offset = 0;
    for (const std::uint64_t size : sizes) {
      allocations_.push_back({this, offset, padded(size)});
      granules_.add(offset, padded(size));
      blocks_.add(offset, padded(size));
      offset += padded(size);
    }
    if (!sizes.empty() && !is_in_series_) pages_.disown();
  }
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;
  ~Region() {
    last_freed_size = pages_.size();
    if (is_in_series_) delete spare_pages.exchange(owner_.release());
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
    if (is_in_series_) {
      if (const auto [offset, size] = blocks_.remove(allocation.offset, allocation.size); size != 0)
        pages_.advise(offset, size, os::Advice::reclaimable);
      return drop_reference();
    }
    // The allocation still counts in its blocks here, so no other thread can have unmapped them.
    if (const auto [offset, size] = granules_.remove(allocation.offset, allocation.size); size != 0)
      discard(offset, size);
    if (const auto [offset, size] = blocks_.remove(allocation.offset, allocation.size); size != 0)
      os::unmap({pages_.data() + offset, std::min(size, pages_.size() - offset)});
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

  std::unique_ptr<Pages> owner_;
  Pages& pages_;
  bool is_in_series_;
  Prefaulter prefaulter_;
  std::vector<Allocation> allocations_;
  LiveCounts granules_;
  LiveCounts blocks_;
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
