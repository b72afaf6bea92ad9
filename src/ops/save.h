// Saves a document. The command, Python, LibTorch and the C++ API all save through these two functions.
#pragma once

#include <filesystem>

#include "graph/document.h"
#include "os/os.h"
#include "tensorferry/checkpoint.h"

namespace ferry::detail {

/// Does what Checkpoint::save() documents.
SaveReport save_document(const Document& document, const std::filesystem::path& path,
                         const SaveOptions& options);

/// Does what Checkpoint::save_to() documents.
SaveReport save_document(const Document& document, const WriteFunction& writer, const SaveOptions& options);

/// Throws if `output` is a file that the document still reads from. Unlike a path, an open file cannot be
/// replaced atomically, so writing to it would destroy data before that is read.
void refuse_own_input(const Document& document, const os::File& output);

}  // namespace ferry::detail
