// `ferry ls --depth`: where the bytes are.
#pragma once

#include <cstddef>
#include <string>

#include "tensorferry/inventory.h"

namespace ferry::cli {

/// The subtrees down to `depth`, in which both a slash and a dot end a level.
[[nodiscard]] std::string describe_subtrees(const Inventory& inventory, std::size_t depth, bool as_json);

}  // namespace ferry::cli
