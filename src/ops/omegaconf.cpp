#include "ops/omegaconf.h"

#include "graph/children.h"

namespace ferry::detail {

NodeId omegaconf_attribute(const Graph& graph, NodeId node, std::string_view name) {
  if (!graph.is(node, Kind::object)) return kNoNode;
  const Object& object = graph.object(node);
  if (!graph.is(object.callable, Kind::global) ||
      !graph.global_module(object.callable).starts_with("omegaconf."))
    return kNoNode;
  const std::vector<NodeId> dicts = attribute_dicts(graph, object.state);
  return dicts.empty() ? kNoNode : graph.find(dicts.front(), name);
}

}  // namespace ferry::detail
