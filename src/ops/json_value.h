// Turns the JSON that a user gives for a value into nodes.
#pragma once

#include <optional>
#include <string_view>

#include "graph/graph.h"

namespace ferry::detail {

/// Returns a new value, or nullopt if `json` is not JSON. It may hold NaN, Infinity and integers of any size,
/// as Python writes them. JSON has fewer types than Python, so `old`, which may be kNoNode, decides: in the
/// place of a float an integer becomes a float, and in the place of a tuple an array becomes a tuple.
[[nodiscard]] std::optional<NodeId> add_json_value(Graph& graph, std::string_view json, NodeId old);

}  // namespace ferry::detail
