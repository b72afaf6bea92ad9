#include "io/shards/shard.h"

#include <algorithm>

#include "base/fail.h"

namespace ferry::detail {
namespace {

using Intervals = std::vector<Shard::Interval>;

std::uint64_t length_of(const Intervals& intervals) {
  return intervals.empty() ? 0 : intervals.back().before + intervals.back().length;
}

struct Chunk {
  std::uint64_t begin;
  std::uint64_t end;
};

/// All chunks have the same length until the indices run out, so the last ones may be short or empty.
Chunk chunk_of(Chunk whole, std::int64_t chunks, std::int64_t index) {
  const auto count = static_cast<std::uint64_t>(chunks);
  const std::uint64_t length = (whole.end - whole.begin + count - 1) / count;
  const std::uint64_t begin = std::min(whole.begin + length * static_cast<std::uint64_t>(index), whole.end);
  return {begin, std::min(begin + length, whole.end)};
}

/// Appends the indices that `held` has at the positions of `chunk`.
void append_chunk(const Intervals& held, Chunk chunk, Intervals& out) {
  for (const Shard::Interval& interval : held) {
    const std::uint64_t begin = std::max(chunk.begin, interval.before);
    const std::uint64_t end = std::min(chunk.end, interval.before + interval.length);
    if (begin >= end) continue;
    const std::uint64_t start = interval.start + (begin - interval.before);
    if (!out.empty() && out.back().start + out.back().length == start) {
      out.back().length += end - begin;
    } else {
      out.push_back({start, end - begin, length_of(out)});
    }
  }
}

/// FSDP shards what tensor parallelism has sharded already, although its mesh dimension comes first. It says
/// so with a split factor, which is the number of ranks that cut before it. This returns the placements of
/// one dimension in the order in which they cut, or as they are if the factors stand for no such order. Both
/// readings give the same shards where the sizes are even.
std::vector<MeshPlacement> in_cutting_order(const std::vector<MeshPlacement>& placements) {
  std::vector<MeshPlacement> ordered;
  for (auto next = placements.rbegin(); next != placements.rend(); ++next) {
    auto place = ordered.begin();
    std::int64_t earlier_ranks = 1;
    for (; earlier_ranks < next->split_factor && place != ordered.end(); ++place)
      earlier_ranks *= place->ranks;
    if (earlier_ranks != next->split_factor) return placements;
    ordered.insert(place, {next->dim, next->ranks, next->coordinate, 1});
  }
  return ordered;
}

Intervals held_indices(std::uint64_t length, const std::vector<MeshPlacement>& placements) {
  Intervals held;
  if (length > 0) held.push_back({0, length, 0});
  for (const MeshPlacement& placement : in_cutting_order(placements)) {
    Intervals kept;
    for (std::int64_t i = 0; i < placement.split_factor; ++i) {
      const Chunk piece = chunk_of({0, length_of(held)}, placement.split_factor, i);
      append_chunk(held, chunk_of(piece, placement.ranks, placement.coordinate), kept);
    }
    held = std::move(kept);
  }
  return held;
}

}  // namespace

Shard::Shard(std::span<const std::int64_t> whole_shape, std::size_t item_size,
             std::span<const MeshPlacement> placements)
    : shape_(whole_shape.size()), size_(item_size), whole_size_(item_size) {
  std::vector<std::vector<MeshPlacement>> by_dimension(whole_shape.size());
  for (const MeshPlacement& placement : placements) {
    if (placement.dim >= std::ssize(whole_shape) || placement.coordinate < 0 ||
        placement.coordinate >= placement.ranks || placement.split_factor < 1) {
      fail(ErrorKind::argument,
           text("a tensor of shape {} cannot be sharded along dimension {}.", shape_text(whole_shape),
                placement.dim),
           "Give the DTensor placements that fit its shape.");
    }
    const auto ranks = static_cast<std::uint64_t>(placement.ranks);
    Position& position = placement.dim < 0 ? replicas_ : shards_;
    position = {position.count * ranks,
                position.index * ranks + static_cast<std::uint64_t>(placement.coordinate)};
    if (placement.dim >= 0) by_dimension[static_cast<std::size_t>(placement.dim)].push_back(placement);
  }
  for (std::size_t d = whole_shape.size(); d-- > 0;) {
    const auto length = static_cast<std::uint64_t>(whole_shape[d]);
    Intervals held = held_indices(length, by_dimension[d]);
    const std::uint64_t count = length_of(held);
    if (count != length || !dimensions_.empty())
      dimensions_.insert(dimensions_.begin(), {std::move(held), whole_size_});
    shape_[d] = static_cast<std::int64_t>(count);
    size_ *= count;
    whole_size_ *= length;
  }
}

Shard::Run Shard::run_at(std::uint64_t at, std::uint64_t end) const {
  if (dimensions_.empty()) return {at, end - at};
  const std::uint64_t unit = dimensions_.back().stride;
  Run run{at % unit, end - at};
  std::uint64_t rest = at / unit;
  for (auto dimension = dimensions_.rbegin(); dimension != dimensions_.rend(); ++dimension) {
    const Intervals& intervals = dimension->intervals;
    const std::uint64_t position = rest % length_of(intervals);
    rest /= length_of(intervals);
    const Interval& interval =
        *std::prev(std::ranges::upper_bound(intervals, position, {}, &Interval::before));
    const std::uint64_t within = position - interval.before;
    if (dimension == dimensions_.rbegin())
      run.size = std::min(run.size, (interval.length - within) * unit - at % unit);
    run.offset += (interval.start + within) * dimension->stride;
  }
  return run;
}

}  // namespace ferry::detail
