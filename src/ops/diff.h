// Compares two checkpoints of any formats, path by path.
#pragma once

#include "graph/document.h"
#include "tensorferry/diff.h"

namespace ferry::detail {

/// Does what Checkpoint::diff() documents.
[[nodiscard]] Diff diff_documents(const Document& a, const Document& b, const DiffOptions& options);

}  // namespace ferry::detail
