// Faults in fresh memory just ahead of its use, with huge pages for as long as those are quick.
#pragma once

#include <atomic>
#include <cstddef>
#include <vector>

#include "io/pages.h"

namespace ferry::detail {

/// A huge page is usually several times cheaper than 512 small ones. But a virtual machine may have handed
/// its idle huge pages back to its host, and fetching one is then far slower. Only timing tells.
class Prefaulter {
 public:
  explicit Prefaulter(const Pages& pages);

  /// Safe from several threads.
  void prepare(std::size_t offset, std::size_t size);

 private:
  void populate_huge(std::size_t page);

  const Pages& pages_;
  std::vector<std::atomic<bool>> claimed_;  ///< For each huge page.
  std::atomic<int> slowness_ = 0;           ///< Rises with each slow huge page and falls with each quick one.
  std::atomic<bool> huge_ = true;
};

}  // namespace ferry::detail
