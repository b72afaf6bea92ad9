// Compares the code of two programs.
#pragma once

#include <vector>

#include "graph/document.h"
#include "tensorferry/diff.h"

namespace ferry::detail {

/// Names a file whose code is compared: the document itself, or a file that was opened within it.
struct CodeOwner {
  const Document& document;
  const Document& file;
};

/// Returns a change for each stretch of code that differs, and for each device that differs in equal code.
/// The paths start at the two files.
[[nodiscard]] std::vector<Change> diff_code(CodeOwner a, CodeOwner b);

}  // namespace ferry::detail
