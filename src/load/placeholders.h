// A placeholder pickles as a call into tensorferry._placeholder. Saving turns that back into the original
// call or global.
#pragma once

#include "graph/graph.h"

namespace ferry::detail {

/// Restores the placeholders among the nodes from `first` on.
void restore_placeholders(Graph& graph, NodeId first);

}  // namespace ferry::detail
