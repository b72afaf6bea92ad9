// Opens a checkpoint in whichever format its content shows, and plans an output in a chosen format.
#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "graph/document.h"
#include "io/layout.h"
#include "tensorferry/checkpoint.h"

namespace ferry::detail {

/// `path` may also be an index or a folder of shards.
[[nodiscard]] Document open_document(const std::filesystem::path& path);
[[nodiscard]] Document open_document(const SourcePtr& source);

/// Adds the objects of one shard to `document`, and returns their root.
[[nodiscard]] NodeId read_part(const SourcePtr& source, Document& document);

/// Describes an output file. Its whole layout is decided before any tensor data is read.
struct OutputPlan {
  Layout layout;
  std::vector<StorageId> blob_storages;  ///< This gives each blob's storage, or kNoStorage.
  std::vector<StorageId> read_in_part;   ///< The write itself cannot verify these storages' checksums.
  std::set<std::string> keys_left_out;   ///< These keys are left out, as safetensors stores a tie once.
  std::vector<std::string> warnings;
};

/// Throws ErrorKind::unsupported if `format` cannot hold the document, or the document cannot be rewritten.
[[nodiscard]] OutputPlan plan_output(const Document& document, OutputFormat format);

/// Returns safetensors for a name that ends in `.safetensors`, and the torch format for any other.
[[nodiscard]] OutputFormat format_for_name(const std::filesystem::path& path);

}  // namespace ferry::detail
