// Faults in fresh memory just ahead of its use, with whichever page size is faster at the moment.
#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <mutex>
#include <vector>

#include "io/memory/pages.h"

namespace ferry::detail {

/// A huge page is usually several times cheaper than the small ones that it replaces. But a virtual machine
/// may hand idle memory back to its host, huge pages first, and getting it back is slow. Small pages are then
/// faster, until the fragments that the machine kept run out. Only timing shows which case applies.
class PageSizeChooser {
 public:
  using Cost = std::chrono::nanoseconds;

  [[nodiscard]] bool huge() const { return huge_; }

  /// Records how long it took to fault in one huge page's worth of memory with the current page size.
  void record(Cost cost);

 private:
  bool huge_ = true;
  int samples_ = 0;              ///< The number of samples since the last switch.
  Cost cheapest_ = Cost::max();  ///< The best recent sample. A mean would include preemption.
  Cost other_{};                 ///< What the other size cost at the last switch.
};

class Prefaulter {
 public:
  explicit Prefaulter(const Pages& pages);

  /// Faults in the huge pages that the range touches, each only once. It is thread-safe.
  void prepare(std::size_t offset, std::size_t size);

 private:
  void populate(std::size_t page);

  const Pages& pages_;
  std::vector<std::atomic<bool>> claimed_;  ///< For each huge page, whether a thread has taken it on.
  std::atomic<bool> huge_ = true;           ///< The page size that the system was last asked for.
  std::mutex mutex_;
  PageSizeChooser chooser_;
};

}  // namespace ferry::detail
