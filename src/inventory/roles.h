// A file does not record what each tensor is for. These functions infer that from names and nesting.
#pragma once

#include <span>
#include <vector>

#include "graph/outline.h"
#include "inventory/strays.h"

namespace ferry::detail {

/// Sets the role of each row, and returns the modules and containers that hold the rows. `entries` are all
/// the outline's tensors, in order, and `rows` describes them.
[[nodiscard]] ScopeTree infer_roles(const Outline& outline, std::span<const EntryId> entries,
                                    std::span<TensorRow> rows);

/// Says, by NodeId, which tensors are bookkeeping that a cast has to leave alone. A tensor that has several
/// paths keeps its dtype if any of them says so.
[[nodiscard]] std::vector<bool> tensors_that_keep_dtype(const Outline& outline);

}  // namespace ferry::detail
