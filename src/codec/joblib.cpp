#include "codec/joblib.h"

#include "graph/numpy.h"

namespace ferry::detail {

bool is_joblib_wrapper(const Graph& graph, NodeId node) {
  // scikit-learn used to carry a copy of joblib, under sklearn.externals.
  return graph.is(node, Kind::global) && graph.bytes(node).ends_with(kJoblibWrapper) &&
         graph.global_name(node) == kJoblibWrapper && graph.global_module(node).ends_with(kJoblibModule);
}

std::optional<JoblibArray> describe_joblib_array(const Graph& graph, NodeId wrapper) {
  constexpr std::size_t kMostItems = 64;
  const NodeId state = graph.object(wrapper).state;
  if (!graph.is(state, Kind::dict) || graph.items(state).size() > kMostItems) return std::nullopt;
  JoblibArray array{.array_class = graph.find(state, "subclass"),
                    .shape = graph.find(state, "shape"),
                    .dtype = graph.find(state, "dtype"),
                    .fortran = graph.is_string(graph.find(state, "order"), "F"),
                    .is_padded = graph.is(graph.find(state, "numpy_array_alignment_bytes"), Kind::integer),
                    .nbytes = std::nullopt};
  if (!graph.is(array.array_class, Kind::global) || !graph.is(array.dtype, Kind::object)) return std::nullopt;
  // A dtype that numpy pickles as some other call, such as that of variable strings, holds objects too.
  if (!graph.is_call(array.dtype, "numpy", "dtype")) return array;
  const std::optional<NumpyType> type = as_numpy_type(graph, array.dtype);
  if (type && type->holds_objects) return array;
  if (type) array.nbytes = numpy_nbytes(graph, array.shape, *type);
  return array.nbytes ? std::optional(array) : std::nullopt;
}

NodeId add_joblib_array(Graph& graph, const JoblibArray& array, NodeId data) {
  // Every version of numpy resolves the old name of this module when it unpickles.
  const NodeId callable = graph.add_global("numpy.core.multiarray", "_reconstruct");
  // joblib loads what was a mapped array as a plain one.
  const NodeId array_class = graph.global_name(array.array_class) == "memmap"
                                 ? graph.add_global("numpy", "ndarray")
                                 : array.array_class;
  const NodeId args = graph.add_tuple(
      {array_class, graph.add_tuple({graph.add_integer(0)}), graph.add_bytes(Kind::bytes, "b")});
  const NodeId state = graph.add_tuple(
      {graph.add_integer(1), array.shape, array.dtype, array.fortran ? Graph::kTrue : Graph::kFalse, data});
  return graph.add_object({.callable = callable, .args = args, .state = state});
}

}  // namespace ferry::detail
