#include "ops/describe_value.h"

#include "base/limits.h"
#include "base/table.h"
#include "base/text.h"
#include "formats/program/script_code.h"
#include "graph/values.h"
#include "ops/compare_values.h"
#include "ops/value_summary.h"

namespace ferry::detail {

std::optional<std::string> imported_name(const Graph& graph, NodeId node) {
  std::string attributes;
  for (int depth = 0; depth < kMaxClassNesting && graph.is_call(node, "builtins", "getattr"); ++depth) {
    const Object& call = graph.object(node);
    const std::span<const NodeId> args = graph.items(call.args);
    const bool altered = call.state != kNoNode || call.items != kNoNode || call.pairs != kNoNode;
    if (altered || args.size() != 2 || !graph.is(args[1], Kind::string)) return std::nullopt;
    attributes.insert(0, '.' + escaped(graph.bytes(args[1])));
    node = args[0];
  }
  if (!graph.is(node, Kind::global)) return std::nullopt;
  std::string name = class_name(graph, node) + attributes;
  if (name.starts_with("numpy._core.")) name.erase(name.find('_'), 1);  // numpy 2 renamed that module.
  return name;
}

std::string kind_of(const Graph& graph, NodeId node) {
  if (graph.is_call(node, "collections", "OrderedDict")) return "dict";
  std::optional<std::string> name = imported_name(graph, node);
  if (!name && graph.is(node, Kind::object)) name = imported_name(graph, graph.object(node).callable);
  return name ? demangled(*name) : type_name(graph, node);
}

std::string describe_value(const Document& document, NodeId node) {
  const Graph& graph = document.graph;
  if (const std::optional<NumpyValue> array = as_numpy_value(graph, node))
    return describe_numpy_value(graph, *array);
  switch (graph.kind(node)) {
    case Kind::boolean:
    case Kind::integer:
    case Kind::real:
    case Kind::big_integer: return value_summary(document, node);
    case Kind::string:
    case Kind::old_string: return text("\"{}\"", shortened(escaped(graph.bytes(node).substr(0, 1000)), 60));
    case Kind::bytes:
    case Kind::file:
    case Kind::bytearray: return counted(bytes_source(document, node)->size(), "byte");
    case Kind::tensor:
      return text("{} {}", to_string(graph.tensor(node).dtype), shape_text(graph.tensor(node).shape));
    default: return kind_of(graph, node);
  }
}

}  // namespace ferry::detail
