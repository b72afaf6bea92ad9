// Applies Edits to a document, in their fixed order.
#pragma once

#include "graph/document.h"
#include "tensorferry/edits.h"

namespace ferry::detail {

/// After a failure the document is unchanged.
EditReport apply_edits(Document& document, const Edits& given);

}  // namespace ferry::detail
