// Faults in fresh memory just ahead of its use, with whichever size of page is quicker at the moment.
#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <mutex>
#include <vector>

#include "io/memory/pages.h"

namespace ferry::detail {

/// A huge page is usually several times cheaper than the small ones that it replaces. But a virtual machine
/// may hand idle memory back to its host, huge pages first, and fetching that is slow. Small pages then win
/// until the scraps that it kept run out. Only timing tells which is the case.
class PageChooser {
 public:
  using Cost = std::chrono::nanoseconds;

  [[nodiscard]] bool huge() const { return huge_; }

  /// Takes the time that one huge page's worth of memory took under the current choice.
  void record(Cost cost);

 private:
  bool huge_ = true;
  int samples_ = 0;              ///< Since the last switch.
  Cost cheapest_ = Cost::max();  ///< Of the last few samples. A mean would count preemption.
  Cost other_{};                 ///< What the other size cost at the last switch.
};

class Prefaulter {
 public:
  explicit Prefaulter(const Pages& pages);

  /// Safe from several threads.
  void prepare(std::size_t offset, std::size_t size);

 private:
  void populate(std::size_t page);

  const Pages& pages_;
  std::vector<std::atomic<bool>> claimed_;  ///< For each huge page.
  std::atomic<bool> huge_ = true;           ///< What the kernel was last told.
  std::mutex mutex_;
  PageChooser chooser_;
};

}  // namespace ferry::detail
