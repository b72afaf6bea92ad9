// Lists the tensors of a document.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "graph/outline.h"
#include "tensorferry/inventory.h"

namespace ferry::detail {

/// Every tensor of an outline, with its role and whether it is a stray.
struct Listing {
  std::vector<TensorRow> rows;
  std::vector<EntryId> entries;  ///< The outline's entry for each row.
};

[[nodiscard]] Listing list_tensors(const Outline& outline);

/// Lists the tensors that `selectors` select, or all if there are none. Strays are judged against the whole
/// document. If `nodes` is set, it receives the node of each row.
[[nodiscard]] Inventory make_inventory(const Document& document, std::span<const std::string> selectors = {},
                                       std::vector<NodeId>* nodes = nullptr);

}  // namespace ferry::detail
