#include "load/placeholders.h"

namespace ferry::detail {

void restore_placeholders(Graph& graph, NodeId first) {
  constexpr std::string_view kModule = "tensorferry._placeholder";
  const auto present = [](NodeId node) { return node == Graph::kNone ? kNoNode : node; };
  const std::size_t end = graph.size();
  for (NodeId node = first; node < end; ++node) {
    if (!graph.is(node, Kind::object)) continue;
    Object& call = graph.object(node);
    const std::span<const NodeId> args = graph.items(call.args);
    if (graph.is_call(node, kModule, "inert_global") && args.size() == 2 && graph.is(args[0], Kind::string) &&
        graph.is(args[1], Kind::string)) {
      graph.replace(node, graph.add_global(graph.bytes(args[0]), graph.bytes(args[1])));
    } else if (graph.is_call(node, kModule, "inert_call") && args.size() == 5 &&
               graph.is(args[1], Kind::tuple)) {
      // The arguments are (callable, args, kwargs, is_newobj, setter).
      call.callable = args[0];
      call.args = args[1];
      call.kwargs = present(args[2]);
      call.call = args[3] == Graph::kTrue ? Object::Call::newobj : Object::Call::reduce;
      call.setter = present(args[4]);
    }
  }
}

}  // namespace ferry::detail
