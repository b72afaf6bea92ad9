#include "io/prefault.h"

#include <sys/mman.h>

#include <chrono>

namespace ferry::detail {
namespace {

/// MADV_POPULATE_WRITE, which older C libraries do not name. Before Linux 5.14 it fails, and pages are
/// faulted in as they are written.
constexpr int kPopulateWrite = 23;

/// About what 512 small pages cost.
constexpr std::chrono::microseconds kSlowHugePage{1000};

/// A few slow pages may only mean that the thread was preempted.
constexpr int kTooSlow = 8;

}  // namespace

Prefaulter::Prefaulter(const Pages& pages)
    : pages_(pages), claimed_(round_up(pages.size(), kHugePage) / kHugePage) {}

void Prefaulter::prepare(std::size_t offset, std::size_t size) {
  for (std::size_t page = offset / kHugePage; page * kHugePage < offset + size; ++page) {
    if (claimed_[page] || claimed_[page].exchange(true)) continue;
    if (huge_) {
      populate_huge(page);
    } else {
      pages_.advise(page * kHugePage, kHugePage, kPopulateWrite);
    }
  }
}

void Prefaulter::populate_huge(std::size_t page) {
  const auto start = std::chrono::steady_clock::now();
  pages_.advise(page * kHugePage, kHugePage, kPopulateWrite);
  if (std::chrono::steady_clock::now() - start < kSlowHugePage) {
    if (slowness_ > 0) --slowness_;
  } else if (++slowness_ >= kTooSlow && huge_.exchange(false)) {
    pages_.advise(0, pages_.size(), MADV_NOHUGEPAGE);
  }
}

}  // namespace ferry::detail
