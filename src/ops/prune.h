// Implements the edits that remove values: keep and drop.
#pragma once

#include <vector>

#include "graph/outline.h"
#include "ops/transaction.h"
#include "tensorferry/edits.h"

namespace ferry::detail {

/// Returns the focus of an outline that `edits` are to be applied through.
[[nodiscard]] Focus focus_of(const Edits& edits);

/// Returns a flag per entry, which is true if `edits` remove the entry from its container.
[[nodiscard]] std::vector<bool> choose_removals(const Outline& outline, const Edits& edits);

void remove_entries(Document& document, const Outline& outline, std::vector<bool> removals,
                    Transaction& transaction);

}  // namespace ferry::detail
