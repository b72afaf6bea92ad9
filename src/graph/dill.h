// Recognises the pickles of dill that a graph cannot hold whole.
#pragma once

#include "graph/document.h"

namespace ferry::detail {

/// Returns true if the document holds a function or a class that dill has pickled with its code. dill
/// finishes those with calls whose results it discards, and a graph has no node for such a call.
[[nodiscard]] bool holds_code_from_dill(const Document& document);

}  // namespace ferry::detail
