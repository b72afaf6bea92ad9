#include "graph/numpy.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <utility>

#include "base/limits.h"
#include "graph/values.h"

namespace ferry::detail {
namespace {

constexpr auto kNumpyTypes = std::to_array<std::pair<std::string_view, DType>>({
    {"f8", DType::float64},
    {"f4", DType::float32},
    {"f2", DType::float16},
    {"c16", DType::complex128},
    {"c8", DType::complex64},
    {"i8", DType::int64},
    {"i4", DType::int32},
    {"i2", DType::int16},
    {"i1", DType::int8},
    {"u8", DType::uint64},
    {"u4", DType::uint32},
    {"u2", DType::uint16},
    {"u1", DType::uint8},
    {"b1", DType::boolean},
});

std::span<const NodeId> tuple_items(const Graph& graph, NodeId node) {
  return graph.is(node, Kind::tuple) ? graph.items(node) : std::span<const NodeId>();
}

bool is_whole_number(const Graph& graph, NodeId node) {
  return graph.is(node, Kind::integer) || graph.is(node, Kind::boolean);
}

/// numpy 2 renamed `numpy.core` to `numpy._core`.
bool calls_numpy_core(const Graph& graph, NodeId node, std::string_view name) {
  const NodeId callable = graph.object(node).callable;
  return graph.is(callable, Kind::global) && graph.global_name(callable) == name &&
         (graph.global_module(callable).starts_with("numpy.core.") ||
          graph.global_module(callable).starts_with("numpy._core."));
}

/// Reorders the dimensions as `transpose(axes)` does. Returns false if `axes` is no permutation.
bool transpose(const Graph& graph, std::span<const NodeId> axes, NumpyValue& value) {
  const NumpyValue stored = value;
  std::vector<bool> seen(stored.shape.size());
  if (axes.size() != seen.size()) return false;
  for (std::size_t i = 0; i < axes.size(); ++i) {
    if (!graph.is(axes[i], Kind::integer)) return false;
    const auto axis = static_cast<std::size_t>(graph.integer(axes[i]));
    if (axis >= seen.size() || seen[axis]) return false;
    seen[axis] = true;
    value.shape[i] = stored.shape[axis];
    value.strides[i] = stored.strides[axis];
  }
  return true;
}

}  // namespace

// The state is (version, byte order, subarray, names, fields, size or -1, alignment, flags...).
std::optional<NumpyType> as_numpy_type(const Graph& graph, NodeId node) {
  if (!graph.is_call(node, "numpy", "dtype")) return std::nullopt;
  const std::span<const NodeId> args = graph.items(graph.object(node).args);
  const std::span<const NodeId> state = tuple_items(graph, graph.object(node).state);
  if (args.empty() || !graph.is(args[0], Kind::string) || graph.bytes(args[0]).empty() || state.size() < 8 ||
      !graph.is(state[5], Kind::integer) || !graph.is(state[7], Kind::integer)) {
    return std::nullopt;
  }
  NumpyType type{.code = graph.bytes(args[0]),
                 .size = graph.integer(state[5]),
                 .big_endian = graph.is_string(state[1], ">"),
                 .holds_objects = (graph.integer(state[7]) & 1) != 0};
  if (type.size < 0) std::from_chars(type.code.data() + 1, type.code.data() + type.code.size(), type.size);
  if (type.size < 0) return std::nullopt;
  const auto* known = std::ranges::find(kNumpyTypes, type.code, &decltype(kNumpyTypes)::value_type::first);
  if (known != kNumpyTypes.end() && std::cmp_equal(item_size(known->second), type.size))
    type.dtype = known->second;
  return type;
}

std::optional<std::uint64_t> numpy_nbytes(const Graph& graph, NodeId shape, const NumpyType& type) {
  if (!graph.is(shape, Kind::tuple) || graph.items(shape).size() >= kMaxDimensions) return std::nullopt;
  std::optional<std::int64_t> bound = std::max<std::int64_t>(type.size, 1);
  bool is_empty = type.size == 0;
  for (const NodeId size : graph.items(shape)) {
    if (!graph.is(size, Kind::integer) || graph.integer(size) < 0) return std::nullopt;
    is_empty = is_empty || graph.integer(size) == 0;
    bound = multiply_add(*bound, std::max<std::int64_t>(graph.integer(size), 1));
    if (!bound) return std::nullopt;
  }
  return is_empty ? 0 : static_cast<std::uint64_t>(*bound);
}

std::optional<NumpyValue> as_numpy_value(const Graph& graph, NodeId node) {
  if (!graph.is(node, Kind::object)) return std::nullopt;
  const Object& call = graph.object(node);
  if (call.items != kNoNode || call.pairs != kNoNode || call.setter != kNoNode) return std::nullopt;
  const std::span<const NodeId> args = graph.items(call.args);
  const std::span<const NodeId> state = tuple_items(graph, call.state);
  NumpyValue value;
  NodeId shape = Graph::kEmptyTuple;
  std::span<const NodeId> axes;
  if (state.size() == 5 && !args.empty() && calls_numpy_core(graph, node, "_reconstruct")) {
    // The state is (version, shape, dtype, fortran, data).
    if (!is_whole_number(graph, state[3])) return std::nullopt;
    value = {.array_class = args[0],
             .type_node = state[2],
             .data = state[4],
             .fortran = graph.integer(state[3]) != 0};
    shape = state[1];
  } else if (call.state == kNoNode && args.size() >= 4 && calls_numpy_core(graph, node, "_frombuffer")) {
    // The arguments are (data, dtype, shape, order), and for the order "K" also the axes.
    value = {.type_node = args[1], .data = args[0], .fortran = graph.is_string(args[3], "F")};
    shape = args[2];
    if (args.size() > 4 && graph.is_string(args[3], "K")) axes = tuple_items(graph, args[4]);
  } else if (call.state == kNoNode && args.size() == 2 && calls_numpy_core(graph, node, "scalar")) {
    value = {.type_node = args[0], .data = args[1], .is_scalar = true};
  } else {
    return std::nullopt;
  }
  const std::optional<NumpyType> type = as_numpy_type(graph, value.type_node);
  const bool is_data = is_bytes(graph, value.data) || graph.is(value.data, Kind::string) ||
                       graph.is(value.data, Kind::old_string);
  if (!type || type->holds_objects || !is_data) return std::nullopt;
  const std::optional<std::uint64_t> nbytes = numpy_nbytes(graph, shape, *type);
  if (!nbytes) return std::nullopt;
  value.type = *type;
  value.nbytes = *nbytes;
  for (const NodeId size : graph.items(shape)) value.shape.push_back(graph.integer(size));
  std::vector<std::int64_t> sizes = value.shape;
  if (value.fortran) std::ranges::reverse(sizes);
  value.strides = contiguous_strides(sizes);
  if (value.fortran) std::ranges::reverse(value.strides);
  if (!axes.empty() && !transpose(graph, axes, value)) return std::nullopt;
  return value;
}

}  // namespace ferry::detail
