// Turns a list of wanted ranges into few, well-ordered requests, and shares those among threads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "io/buffer.h"
#include "io/source.h"
#include "io/transfer/worker_group.h"

namespace ferry::detail {

/// The request sizes that suit one kind of source.
struct ReadCosts {
  std::size_t request;  ///< The size of the largest request.
  std::size_t small;    ///< Up to this size a range is cheaper to copy than to ask for on its own.
  std::size_t gap;      ///< Reading this many unwanted bytes costs about as much as one more request.
};

[[nodiscard]] ReadCosts read_costs(const Source& source);

struct WantedRange {
  const Source* source;
  std::uint64_t offset;
  std::uint64_t size;
  std::size_t index;  ///< The caller uses this to identify the range.
};

/// A run is one range of any size, or several small ones that a single request covers.
struct Run {
  const Source* source;
  std::uint64_t offset;
  std::uint64_t size;
  std::span<const WantedRange> ranges;
};

/// Sorts `ranges` by source and offset, and groups them into runs. The runs point into `ranges`.
[[nodiscard]] std::vector<Run> merge_ranges(std::span<WantedRange> ranges);

/// Reads from a cold cache wait for the disk, so they get more threads than there are cores.
enum class Cache : std::uint8_t { warm, cold };

/// Calls `read` for each run, with the thread's own buffer, on as many threads as the work justifies. The
/// runs of one sequential source stay in order on one thread.
void for_each_run(std::span<const Run> runs, WorkerGroup& workers,
                  const std::function<void(const Run&, Buffer&)>& read, Cache cache = Cache::warm);

/// Returns a range of `source`, in place if it is in memory and otherwise read into `buffer`.
[[nodiscard]] std::span<const std::byte> fetch(const Source& source, std::uint64_t offset, std::size_t size,
                                               Buffer& buffer);

}  // namespace ferry::detail
