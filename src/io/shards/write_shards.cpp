#include "io/shards/write_shards.h"

#include <algorithm>
#include <atomic>

#include "io/memory/pages.h"
#include "io/shards/shard_crc.h"
#include "io/transfer/worker_group.h"

namespace ferry::detail {
namespace {

constexpr std::uint64_t kShardBlockSize = 4 * kMiB;
constexpr std::size_t kShardWriters = 4;

/// A shorter run is not worth waiting for the disk, so it goes through the page cache.
constexpr std::uint64_t kShortestDirectRun = 512 * kKiB;

/// A block is a range of a shard's own bytes.
struct ShardBlock {
  std::size_t shard;
  std::uint64_t begin;
  std::uint64_t end;
  bool aligned;  ///< If true, it is one run that covers whole pages of the file.
};

void add_blocks(const PlacedShard& placed, std::size_t index, std::vector<ShardBlock>& blocks) {
  std::uint64_t done = 0;
  const auto add_until = [&](std::uint64_t end, bool aligned) {
    for (; done < end; done = blocks.back().end)
      blocks.push_back({index, done, std::min(done + kShardBlockSize, end), aligned});
  };
  const std::uint64_t size = placed.shard.size();
  for (std::uint64_t at = 0; placed.offset && at < size;) {
    const Shard::Run run = placed.shard.run_at(at, size);
    if (run.size >= kShortestDirectRun) {
      const std::uint64_t start = *placed.offset + run.offset;
      add_until(at + (round_up(start, os::kSharedAlignment) - start), false);
      add_until(at + run.size - (start + run.size) % os::kSharedAlignment, true);
    }
    at += run.size;
  }
  add_until(size, false);
}

}  // namespace

std::vector<std::uint32_t> write_shards(std::span<const PlacedShard> shards, os::SharedOutput& file,
                                        const Progress& progress) {
  std::vector<ShardBlock> blocks;
  std::uint64_t total = 0;
  for (std::size_t i = 0; i < shards.size(); ++i) {
    add_blocks(shards[i], i, blocks);
    total += shards[i].shard.size();
  }
  // A write through the page cache locks the file against direct ones, so the two kinds are kept apart.
  std::stable_partition(blocks.begin(), blocks.end(), [](const ShardBlock& block) { return block.aligned; });

  std::vector<std::atomic<std::uint32_t>> terms(shards.size());
  WorkerGroup workers(progress, total);
  workers.run(std::min<std::uint64_t>(kShardWriters, total / kShardBlockSize + 1), [&] {
    const Pages memory(std::clamp<std::uint64_t>(total, 1, kShardBlockSize));
    for (std::size_t next = workers.claim(); next < blocks.size(); next = workers.claim()) {
      const ShardBlock& block = blocks[next];
      const PlacedShard& placed = shards[block.shard];
      const std::span<std::byte> bytes(memory.data(), block.end - block.begin);
      read_range(placed.values, block.begin, bytes);
      CrcTerm term;
      for (std::uint64_t at = block.begin; at < block.end;) {
        const Shard::Run run = placed.shard.run_at(at, block.end);
        const std::span<const std::byte> piece = bytes.subspan(at - block.begin, run.size);
        term.add(run.offset, piece);
        if (placed.offset) file.write(*placed.offset + run.offset, piece, block.aligned);
        at += run.size;
      }
      terms[block.shard] ^= term.within(placed.shard.whole_size());
      workers.advance(bytes.size());
    }
  });
  return {terms.begin(), terms.end()};
}

}  // namespace ferry::detail
