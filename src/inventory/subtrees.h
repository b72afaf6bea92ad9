// Sums up an inventory by subtree, for `ferry ls --depth`.
#pragma once

#include <string>

#include "tensorferry/inventory.h"

namespace ferry::detail {

[[nodiscard]] std::string subtrees_as_text(const Inventory& inventory, const ListOptions& options);
[[nodiscard]] std::string subtrees_as_json(const Inventory& inventory, const ListOptions& options);

}  // namespace ferry::detail
