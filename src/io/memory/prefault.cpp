#include "io/memory/prefault.h"

#include <algorithm>
#include <utility>

namespace ferry::detail {
namespace {

/// If a huge page is faulted in this quickly, small pages cannot be faster.
constexpr std::chrono::microseconds kQuickHugePage{700};

constexpr int kSamplesPerDecision = 4;

/// After this many samples the other size is tried again, as its cost may have changed.
constexpr int kSamplesPerRetry = 64;

}  // namespace

void PageSizeChooser::record(Cost cost) {
  cheapest_ = std::min(cheapest_, cost);
  if (++samples_ % kSamplesPerDecision != 0) return;
  const Cost current = std::exchange(cheapest_, Cost::max());
  if (huge_ && current < kQuickHugePage) {
    samples_ = 0;
  } else if (current > other_ || samples_ >= kSamplesPerRetry) {
    huge_ = !huge_;
    other_ = current;
    samples_ = 0;
  }
}

Prefaulter::Prefaulter(const Pages& pages)
    : pages_(pages), claimed_(round_up(pages.size(), kHugePage) / kHugePage) {}

void Prefaulter::prepare(std::size_t offset, std::size_t size) {
  for (std::size_t page = offset / kHugePage; page * kHugePage < offset + size; ++page) {
    if (!claimed_[page] && !claimed_[page].exchange(true)) populate(page);
  }
}

void Prefaulter::populate(std::size_t page) {
  const bool huge = huge_;
  const auto start = std::chrono::steady_clock::now();
  pages_.advise(page * kHugePage, kHugePage, os::Advice::populate);
  const auto cost = std::chrono::steady_clock::now() - start;

  const std::scoped_lock lock(mutex_);
  if (huge != chooser_.huge()) return;  // Another thread switched meanwhile.
  chooser_.record(cost);
  if (huge == chooser_.huge()) return;
  pages_.advise(0, pages_.size(), huge ? os::Advice::small_pages : os::Advice::huge_pages);
  huge_ = !huge;
}

}  // namespace ferry::detail
