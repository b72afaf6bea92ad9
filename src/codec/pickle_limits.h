// Bounds the time and memory that reading a pickle can take.
//
// Both are linear in the size of the pickle, so the limits are far above any real file. Reaching one by
// building a graph would take many gigabytes. So a pickle that proves large is first scanned, which builds
// nothing and is about as fast as reading the file.
#pragma once

#include <cstdint>
#include <limits>

#include "base/limits.h"
#include "codec/cursor.h"

namespace ferry::detail {

/// Bytes of at least this size count as large, and are worth keeping out of the graph.
inline constexpr std::uint64_t kLargeBytes = 1024;

struct PickleLimits {
  std::uint64_t opcodes = kMaxOpcodes;
  std::uint64_t held_bytes = std::numeric_limits<std::uint64_t>::max();  ///< This counts strings and bytes.

  /// Returns the limits for a pickle that was compressed to `size` bytes, which keep its cost in proportion
  /// to those. A size of 0 means that it was not compressed.
  [[nodiscard]] static PickleLimits if_compressed_to(std::uint64_t size);

  /// Each throws ErrorKind::limit if the count is beyond its limit.
  void check_opcodes(std::uint64_t count, std::string_view file) const;
  void check_held_bytes(std::uint64_t count, std::string_view file) const;
};

/// Checks the pickle at the cursor against the limits, and returns the number of its opcodes. It gives up at
/// the first of joblib's arrays, whose data lies between the opcodes.
std::uint64_t scan_pickle(Cursor& cursor, const PickleLimits& limits);

/// Counts what one pickle has used. Its members throw ErrorKind::limit.
class PickleBudget {
 public:
  /// The pickle starts at the cursor, which must outlive the budget.
  PickleBudget(const Cursor& cursor, const PickleLimits& limits);

  [[nodiscard]] std::uint64_t opcodes() const { return opcodes_; }

  /// `values` is the size of the graph, which earlier pickles of the file have added to.
  void count_opcode(std::uint64_t values) {
    if (++opcodes_ > next_review_) review(values);
  }
  /// Counts work that takes as long as this many opcodes.
  void count_work(std::uint64_t opcodes) { opcodes_ += opcodes; }
  /// Counts a value that the graph is about to hold.
  void hold(std::uint64_t bytes);
  /// Counts bytes that are copied from an earlier value, which a pickle can refer to many times.
  void copy(std::uint64_t bytes);
  /// Counts bytes that are left in the file, and so allow no copies.
  void leave_unread(std::uint64_t bytes) { unread_bytes_ += bytes; }

 private:
  void review(std::uint64_t values);
  void scan_once();

  const Cursor& cursor_;
  PickleLimits limits_;
  std::uint64_t start_;
  std::uint64_t opcodes_ = 0;
  std::uint64_t next_review_ = 0;
  std::uint64_t held_bytes_ = 0;
  std::uint64_t copied_bytes_ = 0;
  std::uint64_t unread_bytes_ = 0;
  bool needs_scan_;
};

}  // namespace ferry::detail
