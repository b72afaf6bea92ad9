// Implements the edit that gives each tensor its own memory. It has two steps, so that the selectors of other
// edits can tell the tensors apart, and so that nothing is copied for a tensor that is left out.
#pragma once

#include "graph/outline.h"
#include "ops/transaction.h"
#include "tensorferry/edits.h"

namespace ferry::detail {

/// Where several keys hold one tensor object, this gives each key but the first a new object with the same
/// view. Other references stay, because a pickled optimizer finds its parameters by their identity.
void separate_tensor_objects(Document& document, Transaction& transaction);

/// Gives each tensor object a storage of its own. `outline` has to describe the document's current state.
void separate_storages(Document& document, const Outline& outline, Transaction& transaction,
                       EditReport& report);

/// Warns of the paths that still share memory, or that none did.
void review_untying(const Document& document, EditReport& report);

}  // namespace ferry::detail
