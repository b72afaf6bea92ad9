#include "ops/compare_bytes.h"

#include <algorithm>

#include "base/dtype_table.h"
#include "base/table.h"
#include "base/text.h"
#include "graph/tensor_values.h"
#include "graph/values.h"
#include "io/buffer.h"

namespace ferry::detail {
namespace {

/// Spells out a dtype with its fields and units, but not what differs between versions of numpy or Python.
std::string spelled_out(const Graph& graph, NodeId dtype) {
  constexpr std::size_t kMostParts = 100'000;
  std::string out;
  std::vector<NodeId> pending{dtype};
  for (std::size_t parts = 0; !pending.empty() && parts < kMostParts; ++parts) {
    const NodeId node = pending.back();
    pending.pop_back();
    if (const std::optional<NumpyType> type = as_numpy_type(graph, node)) {
      out += text("{}{} ", type->big_endian ? ">" : "", type->code.substr(0, 32));
      const std::span<const NodeId> state = graph.items(graph.object(node).state);
      if (state.size() > 8) pending.push_back(state[8]);
      pending.insert(pending.end(), {state[4], state[2]});
    } else if (graph.is(node, Kind::integer)) {
      out += text("{} ", graph.integer(node));
    } else if (graph.is(node, Kind::string) || graph.is(node, Kind::bytes)) {
      out += text("{} ", graph.bytes(node).substr(0, 256));
    } else if (graph.is(node, Kind::tuple) || graph.is(node, Kind::dict)) {
      const std::span<const NodeId> items = graph.items(node).first(
          std::min(graph.items(node).size(), kMostParts - std::min(kMostParts, pending.size())));
      pending.insert(pending.end(), items.rbegin(), items.rend());
    }
  }
  return out.substr(0, out.size() - 1);
}

std::string dtype_text(const Graph& graph, const NumpyValue& value) {
  return value.type.dtype ? std::string(to_string(*value.type.dtype))
                          : escaped(spelled_out(graph, value.type_node));
}

std::string class_text(const Graph& graph, const NumpyValue& value) {
  if (value.is_scalar) return "numpy scalar";
  return value.array_class == kNoNode ? "numpy.ndarray" : class_name(graph, value.array_class);
}

/// Views a numpy value as a tensor of a document of its own. Elements of a type that PyTorch lacks become a
/// last dimension of bytes.
struct NumpyAsTensor {
  NumpyAsTensor(const Document& outer, const NumpyValue& value) {
    std::vector<std::int64_t> shape = value.shape;
    std::vector<std::int64_t> strides = value.strides;
    if (!value.type.dtype) {
      for (std::int64_t& stride : strides) stride *= value.type.size;
      shape.push_back(value.type.size);
      strides.push_back(1);
    }
    const DType dtype = value.type.dtype.value_or(DType::uint8);
    document.name = outer.name;
    tensor = {.dtype = dtype,
              .shape = document.graph.keep(shape),
              .strides = document.graph.keep(strides),
              .storage = document.add_storage({.blob = numpy_blob(outer, value)})};
  }

  Document document;
  Tensor tensor;
};

}  // namespace

std::optional<NumpyValue> comparable_numpy_value(const Document& document, NodeId node) {
  std::optional<NumpyValue> value = as_numpy_value(document.graph, node);
  return value && bytes_source(document, value->data)->size() == value->nbytes ? value : std::nullopt;
}

std::string describe_numpy_value(const Graph& graph, const NumpyValue& value) {
  return text("numpy {}{}", shortened(dtype_text(graph, value), 60),
              value.is_scalar ? "" : ' ' + shape_text(value.shape));
}

std::vector<Change> compare_numpy_values(const Document& a, const NumpyValue& x, const Document& b,
                                         const NumpyValue& y, Tolerance tolerance) {
  if (class_text(a.graph, x) != class_text(b.graph, y))
    return {{{}, ChangeKind::type, class_text(a.graph, x), class_text(b.graph, y)}};
  std::vector<Change> changes;
  const bool are_numbers = x.type.dtype && y.type.dtype;
  if (dtype_text(a.graph, x) != dtype_text(b.graph, y) || (!are_numbers && x.type.size != y.type.size))
    changes.push_back({{},
                       ChangeKind::dtype,
                       shortened(dtype_text(a.graph, x), 60),
                       shortened(dtype_text(b.graph, y), 60)});
  if (x.shape != y.shape)
    changes.push_back({{}, ChangeKind::shape, shape_text(x.shape), shape_text(y.shape)});
  if (x.shape != y.shape || (!are_numbers && !changes.empty())) return changes;
  const NumpyAsTensor ours(a, x);
  const NumpyAsTensor theirs(b, y);
  const std::optional<ValueDifference> found =
      compare_values(ours.document, ours.tensor, theirs.document, theirs.tensor,
                     are_numbers ? tolerance : Tolerance(), [](std::uint64_t) {});
  if (found && are_numbers) {
    changes.push_back({{}, ChangeKind::values, {}, {}, found});
  } else if (!found || found->differing > 0) {
    changes.push_back({{}, ChangeKind::value, describe_numpy_value(a.graph, x), "other content"});
  }
  return changes;
}

bool same_bytes(const Source& a, const Source& b) {
  if (a.size() != b.size()) return false;
  for (std::uint64_t done = 0; done < a.size(); done += kMiB) {
    const std::size_t count = std::min<std::uint64_t>(kMiB, a.size() - done);
    if (read_string(a, done, count) != read_string(b, done, count)) return false;
  }
  return true;
}

}  // namespace ferry::detail
