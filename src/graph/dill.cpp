#include "graph/dill.h"

#include <algorithm>

#include "graph/values.h"

namespace ferry::detail {

bool holds_code_from_dill(const Document& document) {
  const Graph& graph = document.graph;
  const auto creates_code = [&](NodeId node) {
    return graph.is_global(node, "dill._dill", "_create_function") ||
           graph.is_global(node, "dill._dill", "_create_type") ||
           graph.is_global(node, "dill._dill", "_create_cell");
  };
  // Scanning the nodes is far cheaper than following them, and nearly always settles it.
  for (NodeId node = 0; node < graph.size(); ++node) {
    if (creates_code(node)) return std::ranges::any_of(reachable_nodes(document), creates_code);
  }
  return false;
}

}  // namespace ferry::detail
