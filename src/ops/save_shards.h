// Writes shards and their index so that the checkpoint appears whole or not at all.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "formats/sharded/shard_plan.h"

namespace ferry::detail {

/// `out` is a folder, or a name such as `out/model.safetensors` that the files' names are made from.
[[nodiscard]] std::filesystem::path shard_index_path(const std::filesystem::path& out, OutputFormat format);

/// Makes the folder if need be. Returns warnings.
std::vector<std::string> write_shards(const Document& document, const std::vector<ShardPlan>& shards,
                                      const std::filesystem::path& index, const Progress& progress = {});

}  // namespace ferry::detail
