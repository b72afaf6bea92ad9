// The edit that changes the dtype of floats.
#pragma once

#include <string>
#include <vector>

#include "graph/outline.h"
#include "tensorferry/edits.h"

namespace ferry::detail {

/// Throws ErrorKind::argument unless floats can be cast to `dtype`.
void require_castable(DType dtype);

/// Casts every float tensor except bookkeeping. The values are converted later, as they are read. `outline`
/// has to describe the document in its current state.
void cast_floats(Document& document, const Outline& outline, DType dtype, EditReport& report);

/// Returns a warning if a cast has turned finite values into infinities. Call it after the data has been
/// read.
[[nodiscard]] std::vector<std::string> overflow_warnings(const Document& document);

}  // namespace ferry::detail
