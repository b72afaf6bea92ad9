#include "io/transfer/read_plan.h"

#include <algorithm>

#include "io/damage.h"

namespace ferry::detail {
namespace {

/// A task of this many bytes is worth starting a thread for, yet lets the threads finish at about one time.
constexpr std::uint64_t kTaskCost = 4 * kMiB;

/// Waiting for the disk takes about as long as copying this many bytes.
constexpr std::uint64_t kColdRequestCost = kMiB;

/// More threads than this only compete for memory bandwidth.
constexpr std::size_t kMaxReaders = 8;

bool comes_before(const WantedRange& a, const WantedRange& b) {
  return a.source != b.source ? std::less<>()(a.source, b.source) : a.offset < b.offset;
}

/// Where bytes cross a network, a request may spend at most one part in this many on gaps between ranges.
constexpr std::uint64_t kPartsPerGap = 12;

/// A gap of up to this size is only a record's header, and less than another request's own would be.
constexpr std::uint64_t kFreeGap = 256;

std::uint64_t gap_before(const WantedRange& next, const Run& run) {
  return next.offset - std::min(next.offset, run.offset + run.size);
}

/// `gaps` is the number of unwanted bytes that the run has so far.
bool can_join(const Run& run, std::uint64_t gaps, const WantedRange& next) {
  if (run.source != next.source) return false;
  const std::uint64_t gap = gap_before(next, run);
  if (run.source->access() == Source::Access::bulk && gap > kFreeGap &&
      (gaps + gap) * kPartsPerGap > run.size + gap + next.size)
    return false;
  const ReadCosts costs = read_costs(*run.source);
  return run.ranges.back().size <= costs.small && next.size <= costs.small &&
         next.offset <= run.offset + run.size + costs.gap &&
         next.offset + next.size - run.offset <= costs.request;
}

std::vector<std::span<const Run>> cut_into_tasks(std::span<const Run> runs, Cache cache) {
  std::vector<std::span<const Run>> tasks;
  std::size_t first = 0;
  std::uint64_t cost = 0;
  for (std::size_t end = 1; end <= runs.size(); ++end) {
    const Run& run = runs[end - 1];
    cost += run.size + (cache == Cache::cold ? kColdRequestCost : read_costs(*run.source).gap);
    if (end < runs.size()) {
      const bool chained =
          runs[end].source == run.source && run.source->access() == Source::Access::sequential;
      if (chained || cost < kTaskCost) continue;
    }
    tasks.push_back(runs.subspan(first, end - first));
    first = end;
    cost = 0;
  }
  return tasks;
}

}  // namespace

ReadCosts read_costs(const Source& source) {
  switch (source.access()) {
    case Source::Access::bulk: return {.request = 4 * kMiB, .small = 2 * kMiB, .gap = 128 * kKiB};
    case Source::Access::sequential: return {.request = 4 * kMiB, .small = 32 * kKiB, .gap = 4 * kKiB};
    case Source::Access::random: break;
  }
  // A request of this size is still in the core's cache when it is checksummed.
  return {.request = 256 * kKiB, .small = 16 * kKiB, .gap = 4 * kKiB};
}

std::vector<Run> merge_ranges(std::span<WantedRange> ranges) {
  if (!std::is_sorted(ranges.begin(), ranges.end(), comes_before)) {
    std::sort(ranges.begin(), ranges.end(), comes_before);
  }
  std::vector<Run> runs;
  std::uint64_t gaps = 0;
  for (const WantedRange& range : ranges) {
    if (runs.empty() || !can_join(runs.back(), gaps, range)) {
      gaps = 0;
      runs.push_back({range.source, range.offset, range.size, {&range, 1}});
      continue;
    }
    Run& run = runs.back();
    gaps += gap_before(range, run);
    run.size = std::max(run.size, range.offset + range.size - run.offset);
    run.ranges = {run.ranges.data(), run.ranges.size() + 1};
  }
  return runs;
}

void for_each_run(std::span<const Run> runs, WorkerGroup& workers,
                  const std::function<void(const Run&, Buffer&)>& read, Cache cache) {
  const std::vector<std::span<const Run>> tasks = cut_into_tasks(runs, cache);
  const std::size_t threads =
      tasks.size() < 2
          ? 1
          : std::min({tasks.size(), cache == Cache::cold ? kMaxReaders : os::usable_cores(), kMaxReaders});
  workers.run(threads, [&] {
    Buffer buffer;
    for (std::size_t task = workers.claim(); task < tasks.size(); task = workers.claim()) {
      for (const Run& run : tasks[task]) {
        workers.advance(0);
        read(run, buffer);
      }
    }
  });
}

std::span<const std::byte> fetch(const Source& source, std::uint64_t offset, std::size_t size,
                                 Buffer& buffer) {
  require_within(source, offset, size);
  if (const std::byte* memory = source.memory()) return {memory + offset, size};
  const std::span<std::byte> bytes = buffer.get(size);
  source.read(offset, bytes);
  return bytes;
}

}  // namespace ferry::detail
