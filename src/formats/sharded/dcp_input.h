// Reads a torch.distributed.checkpoint folder as the one nested dict that was saved, with no process group.
#pragma once

#include <filesystem>
#include <string_view>

#include "graph/document.h"
#include "io/sources/assembly.h"

namespace ferry::detail {

/// Lightning saves what is not sharded in this file, beside the shards.
inline constexpr std::string_view kLightningMetadata = "meta.pt";

/// Returns true for `.metadata`, and for the `__N.metadata` that each rank writes if it saves on its own.
[[nodiscard]] bool names_dcp_listing(const std::filesystem::path& path);

/// `metadata` is the file at `path`. If that is one rank's, those of all ranks are read.
void read_dcp(const std::filesystem::path& path, const Source& metadata, Document& document);

/// Returns true for the name of a shard that HuggingFaceStorageWriter saves without consolidating.
[[nodiscard]] bool is_dcp_safetensors(std::string_view name);

/// Reads a folder of such shards, which no file lists, as one flat dict.
void read_dcp_safetensors(const std::filesystem::path& folder, Document& document);

/// Adds the tensor that `boxes` make up. `in_part` says that one of them is only a part of its record.
[[nodiscard]] NodeId add_assembled_tensor(Document& document, std::string_view key, DType dtype,
                                          const std::vector<std::int64_t>& shape, std::vector<ArrayBox> boxes,
                                          bool in_part);

}  // namespace ferry::detail
