// Opens the checkpoints and pickles that a file holds as bytes values, as skorch and e3nn store their
// modules.
#pragma once

#include <string_view>

#include "graph/document.h"

namespace ferry::detail {

/// Opens the files among the nodes from `first` on. One that cannot be opened stays bytes, and is noted in
/// `document.nesting`.
void open_nested_files(Document& document, NodeId first);

/// Adds a node for `bytes`, which have been read into `document` as `file`.
[[nodiscard]] NodeId add_nested_file(Document& document, SourcePtr bytes, Document file);

/// Turns those notes into warnings and unexamined parts, with their paths.
void report_unopened_files(Document& document);

/// Returns true if a file's first 512 bytes show that PyTorch's own writer made it.
[[nodiscard]] bool is_written_by_pytorch(std::string_view head);

}  // namespace ferry::detail
