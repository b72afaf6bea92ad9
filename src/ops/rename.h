// The edits that change keys: rename and strip_prefix.
#pragma once

#include "graph/outline.h"
#include "ops/transaction.h"
#include "tensorferry/edits.h"

namespace ferry::detail {

/// `input` is the outline from before any edit. All rules apply at once, so two keys can be swapped.
void rename_keys(Document& document, const Outline& input, const Edits& edits, Transaction& transaction,
                 EditReport& report);

}  // namespace ferry::detail
