// A placeholder pickles as a call of tensorferry's own. Saving turns that back into the call it stands for.
#pragma once

#include "graph/graph.h"

namespace ferry::detail {

/// Works on the nodes from `first` on.
void restore_placeholders(Graph& graph, NodeId first);

}  // namespace ferry::detail
