// The table of formats: opening by content, and planning an output.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "graph/document.h"
#include "io/layout.h"
#include "tensorferry/checkpoint.h"

namespace ferry::detail {

[[nodiscard]] Document open_document(const std::filesystem::path& path);
[[nodiscard]] Document open_document(const SourcePtr& source);

/// An output file, decided down to its last byte before any tensor data is read.
struct OutputPlan {
  Layout layout;
  std::vector<StorageId> blob_storages;  ///< For each blob of the layout, its storage or kNoStorage.
  std::vector<StorageId> read_in_part;   ///< Storages whose checksums the write itself cannot verify.
  std::vector<std::string> warnings;
};

/// Throws ErrorKind::unsupported if `format` cannot hold the document, or the document cannot be rewritten.
[[nodiscard]] OutputPlan plan_output(const Document& document, OutputFormat format);

[[nodiscard]] OutputFormat format_for_name(const std::filesystem::path& path);

}  // namespace ferry::detail
