// Reads files that are not in the page cache.
//
// Such reads wait for the disk, so more of them are kept in flight than there are cores. On a fast disk,
// filling the page cache then costs more than the reading itself, so they bypass it. On a slow or busy disk
// they do not: there bypassing gains nothing, and the next reader, such as another rank, would have to wait
// for the disk again.
#pragma once

#include <atomic>
#include <cstddef>
#include <map>
#include <mutex>
#include <span>
#include <thread>

#include "io/memory/pages.h"
#include "io/transfer/read_plan.h"

namespace ferry::detail {

class ColdReads {
 public:
  static constexpr std::size_t kRequest = 4 * kMiB;

  /// Returns true if the runs are large and, going by a sample, mostly have to come from a disk.
  [[nodiscard]] static bool are_needed(std::span<const Run> runs);

  /// Returns a range of `source` that was read past the page cache, and that lasts until the thread's next
  /// call. If the result is empty, the caller reads the range in the usual way, which also reports any error.
  [[nodiscard]] std::span<const std::byte> fetch(const Source& source, std::uint64_t offset,
                                                 std::size_t size);

 private:
  [[nodiscard]] std::shared_ptr<const os::File> direct_file(const Source& source);
  [[nodiscard]] std::byte* own_buffer();
  void record(double bytes_per_second);

  std::atomic<bool> bypasses_ = true;
  std::atomic<int> in_flight_ = 0;
  std::mutex mutex_;  // It guards the members below.
  const Source* source_ = nullptr;
  std::shared_ptr<const os::File> direct_;  ///< Only the latest source is kept open.
  std::map<std::thread::id, Pages> buffers_;
  int samples_ = 0;
  double best_speed_ = 0;
};

}  // namespace ferry::detail
