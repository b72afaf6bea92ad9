// Gives Python's built-in values one form in the graph, whichever protocol encoded them.
#pragma once

#include <cstdint>

#include "graph/graph.h"

namespace ferry::detail {

/// Older protocols encode bytes, bytearrays, sets and OrderedDicts as calls. If `callable(*args)` is such a
/// call, this returns a node for the value, and otherwise kNoNode. It adds the number of bytes that it copied
/// to `copied`.
[[nodiscard]] NodeId fold_builtin_call(Graph& graph, NodeId callable, NodeId args, std::uint64_t& copied);

/// If a pickle assigns one key twice, this keeps the last value at the first position, as Python does.
void merge_repeated_keys(Graph& graph, NodeId dict);

}  // namespace ferry::detail
