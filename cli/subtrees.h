// Implements `ferry ls --depth`, which adds up the sizes by subtree.
#pragma once

#include <cstddef>
#include <string>

#include "tensorferry/inventory.h"

namespace ferry::cli {

/// Renders the totals of each subtree down to `depth`. Both a slash and a dot end a level.
[[nodiscard]] std::string describe_subtrees(const Inventory& inventory, std::size_t depth, bool as_json);

}  // namespace ferry::cli
