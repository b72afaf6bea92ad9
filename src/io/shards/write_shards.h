// Writes one rank's shards to their places in a file that other ranks are writing too.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "io/blob.h"
#include "io/shards/shard.h"
#include "tensorferry/progress.h"

namespace ferry::detail {

struct PlacedShard {
  Blob values;  ///< The shard's own bytes. It must be located.
  Shard shard;
  /// Where the whole tensor starts in the file. Without this, the shard is only checksummed.
  std::optional<std::uint64_t> offset;
};

/// Returns each shard's term of its tensor's checksum: see shard_crc.h. It touches no other byte of the file.
[[nodiscard]] std::vector<std::uint32_t> write_shards(std::span<const PlacedShard> shards,
                                                      os::SharedOutput& file, const Progress& progress = {});

}  // namespace ferry::detail
