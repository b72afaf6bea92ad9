// A file does not record what its tensors are to the model. This infers it from names and layout.
#pragma once

#include <span>

#include "graph/outline.h"
#include "inventory/strays.h"

namespace ferry::detail {

/// Sets the role of each row, and returns who holds it. `entries` are all the outline's tensors, in order,
/// and `rows` describes them.
[[nodiscard]] ScopeTree infer_roles(const Outline& outline, std::span<const EntryId> entries,
                                    std::span<TensorRow> rows);

}  // namespace ferry::detail
