// The edit that changes the dtype of floats.
#pragma once

#include <string>
#include <vector>

#include "graph/outline.h"
#include "tensorferry/edits.h"

namespace ferry::detail {

/// Throws ErrorKind::argument unless floats can be cast to `dtype`.
void require_castable(DType dtype);

/// The values are converted as they are read. `outline` is that of the document as it is now.
void cast_floats(Document& document, const Outline& outline, DType dtype, EditReport& report);

/// Once the data has been read: a warning if a cast has turned finite values into infinities.
[[nodiscard]] std::vector<std::string> overflow_warnings(const Document& document);

}  // namespace ferry::detail
