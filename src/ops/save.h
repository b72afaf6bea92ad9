// Saves a document. The command, Python, LibTorch and the C++ API all save through these two functions.
#pragma once

#include <filesystem>

#include "graph/document.h"
#include "tensorferry/checkpoint.h"

namespace ferry::detail {

/// Does what Checkpoint::save() documents.
SaveReport save_document(const Document& document, const std::filesystem::path& path,
                         const SaveOptions& options);

/// Does what Checkpoint::save_to() documents.
SaveReport save_document(const Document& document, const Writer& writer, const SaveOptions& options);

}  // namespace ferry::detail
