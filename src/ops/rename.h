// Implements the edits that change keys: rename and strip_prefix.
#pragma once

#include <optional>

#include "graph/outline.h"
#include "ops/reroot.h"
#include "ops/transaction.h"
#include "tensorferry/edits.h"

namespace ferry::detail {

/// `input` is the outline from before any edit. All rules apply at once, so two keys can be swapped. A `root`
/// that is a dotted prefix is renamed along with its keys.
void rename_keys(Document& document, const Outline& input, const Edits& edits,
                 std::optional<RootChoice>& root, Transaction& transaction, EditReport& report);

}  // namespace ferry::detail
