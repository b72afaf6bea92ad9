// Lists all that a document holds, for `ferry show`.
#pragma once

#include "graph/document.h"
#include "tensorferry/tree.h"

namespace ferry::detail {

[[nodiscard]] Tree make_tree(const Document& document, const TreeOptions& options);

}  // namespace ferry::detail
