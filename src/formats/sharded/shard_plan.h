// Divides a flat dict of tensors into shards, as `transformers` loads them.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "formats/formats.h"

namespace ferry::detail {

struct ShardPlan {
  OutputPlan output;
  std::vector<std::string> keys;  ///< Other readers will find these keys in the shard.
  std::uint64_t nbytes = 0;       ///< This is the size of its tensor data.
};

/// The keys keep their order. A shard holds at most `max_bytes` of data, unless one tensor is larger. Tied
/// tensors stay in one shard, and in torch files views do too.
[[nodiscard]] std::vector<ShardPlan> plan_shards(const Document& document, OutputFormat format,
                                                 std::uint64_t max_bytes);

}  // namespace ferry::detail
