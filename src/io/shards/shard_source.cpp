#include "io/shards/shard_source.h"

#include <cstring>

#include "io/damage.h"
#include "io/shards/shard_crc.h"
#include "io/sources/spool.h"
#include "io/transfer/read_plan.h"

namespace ferry::detail {

ShardSource::ShardSource(Blob whole, Shard shard, bool sums_terms)
    : Source(whole.source->name(), shard.size(), whole.source->access()),
      whole_(std::move(whole)),
      shard_(std::move(shard)),
      sums_terms_(sums_terms) {
  whole_.source = limit_rewinds(whole_.source);
}

void ShardSource::read(std::uint64_t offset, std::span<std::byte> out) const {
  require_within(*this, offset, out.size());
  const ReadCosts costs = read_costs(*whole_.source);
  const std::uint64_t end = offset + out.size();
  CrcTerm term;
  Buffer buffer;
  std::vector<Shard::Run> runs;
  while (offset < end) {
    // Runs with only small gaps between them, as in a shard of columns, share a request.
    runs = {shard_.run_at(offset, end)};
    const std::uint64_t first = runs.front().offset;
    std::uint64_t last = first + runs.front().size;
    for (offset += runs.back().size; offset < end; offset += runs.back().size) {
      const Shard::Run next = shard_.run_at(offset, end);
      if (next.offset - last > costs.gap || next.offset + next.size - first > costs.request) break;
      runs.push_back(next);
      last = next.offset + next.size;
    }
    const std::span<std::byte> window = runs.size() == 1 ? out.first(last - first) : buffer.get(last - first);
    read_range(whole_, first, window);
    for (const Shard::Run& run : runs) {
      if (runs.size() > 1) std::memcpy(out.data(), &window[run.offset - first], run.size);
      if (sums_terms_) term.add(run.offset, out.first(run.size));
      out = out.subspan(run.size);
    }
  }
  if (sums_terms_) term_ ^= term.within(shard_.whole_size());
}

}  // namespace ferry::detail
