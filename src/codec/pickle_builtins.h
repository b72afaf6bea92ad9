// Gives Python's built-in values one form in the graph, whichever protocol spelled them.
#pragma once

#include <cstdint>

#include "graph/graph.h"

namespace ferry::detail {

/// The node for `callable(*args)` if that is only how a protocol spells bytes, a bytearray, a set or an
/// OrderedDict, otherwise kNoNode. Adds the bytes that it copied to `copied`.
[[nodiscard]] NodeId fold_builtin_call(Graph& graph, NodeId callable, NodeId args, std::uint64_t& copied);

/// Where a pickle assigns one key twice, leaves the last value at the first position, as Python does.
void merge_repeated_keys(Graph& graph, NodeId dict);

}  // namespace ferry::detail
