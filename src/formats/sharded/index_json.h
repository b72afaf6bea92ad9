// Reads and writes the `*.index.json` of a Hugging Face checkpoint: {"metadata": {...}, "weight_map": {key:
// shard}}.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "io/source.h"

namespace ferry::detail {

using WeightMap = std::map<std::string, std::string>;

/// Returns true if `head` starts a JSON object, with or without a byte order mark.
[[nodiscard]] bool looks_like_json(std::string_view head);

[[nodiscard]] WeightMap read_weight_map(const Source& index);
[[nodiscard]] std::string index_json(const WeightMap& weights, std::uint64_t total_size);

}  // namespace ferry::detail
