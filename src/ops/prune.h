// The edits that leave things out: keep and drop.
#pragma once

#include <vector>

#include "graph/outline.h"
#include "ops/transaction.h"
#include "tensorferry/edits.h"

namespace ferry::detail {

/// A flag per entry: true for those that `edits` take out of their containers.
[[nodiscard]] std::vector<bool> choose_removals(const Outline& outline, const Edits& edits);

void remove_entries(Document& document, const Outline& outline, std::vector<bool> removals,
                    Transaction& transaction);

}  // namespace ferry::detail
