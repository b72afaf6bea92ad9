// Recognises OmegaConf's configs, which Hydra programs save. A config keeps its entries under `_content`, and
// wraps each plain value in a node that has it under `_val`.
#pragma once

#include "graph/graph.h"

namespace ferry::detail {

/// Returns an attribute of a config or of one of its nodes. Returns kNoNode for any other object.
[[nodiscard]] NodeId omegaconf_attribute(const Graph& graph, NodeId node, std::string_view name);

}  // namespace ferry::detail
