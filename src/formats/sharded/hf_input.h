// Reads the shards that a Hugging Face index names as one flat dict.
#pragma once

#include <filesystem>

#include "graph/document.h"

namespace ferry::detail {

/// `index` is the file at `path`.
void read_hf_index(const std::filesystem::path& path, const Source& index, Document& document);

}  // namespace ferry::detail
