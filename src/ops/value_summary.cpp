#include "ops/value_summary.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "base/big_integer.h"
#include "base/dtype_table.h"
#include "base/table.h"
#include "base/text.h"
#include "formats/program/script_code.h"
#include "graph/tensor_values.h"
#include "graph/values.h"
#include "kernels/summary.h"
#include "ops/compare_bytes.h"
#include "ops/omegaconf.h"

namespace ferry::detail {
namespace {

constexpr std::size_t kLongestValue = 64;
constexpr std::size_t kDeepestValue = 4;
constexpr std::size_t kPreviewedItems = 5;

bool is_sequence_node(const Graph& graph, NodeId node) {
  return graph.kind(node) >= Kind::tuple && graph.kind(node) <= Kind::frozenset;
}

std::string float_text(auto number) {
  const std::string digits = text("{}", number);
  return digits.find_first_not_of("-0123456789") == std::string::npos ? digits + ".0" : digits;
}

/// Shows the start of a string in quotes.
std::string quoted_start(std::string_view content) {
  std::string_view rest = content;
  for (std::size_t taken = 0; taken < kLongestValue - 4 && !rest.empty(); ++taken)
    static_cast<void>(take_code_point(rest));
  return text("\"{}\"{}", escaped(content.substr(0, content.size() - rest.size())),
              rest.empty() ? "" : "...");
}

TreeRow::Value numpy_element(const Document& document, const NumpyValue& array, std::uint64_t index) {
  const DType dtype = array.type.dtype.value_or(DType::bits8);
  const Family family = facts(dtype).family;
  if (family == Family::opaque || family == Family::complex) return {};
  std::array<std::byte, sizeof(double)> bytes{};
  const std::span<std::byte> element = std::span(bytes).first(item_size(dtype));
  read_range(numpy_blob(document, array), index * element.size(), element);
  if (dtype == DType::int64) return std::bit_cast<std::int64_t>(bytes);
  if (dtype == DType::uint64) {
    const auto number = std::bit_cast<std::uint64_t>(bytes);
    return std::in_range<std::int64_t>(number) ? TreeRow::Value(static_cast<std::int64_t>(number))
                                               : std::to_string(number);
  }
  Summary one;
  summarize(dtype, element, one);
  if (family == Family::boolean) return one.max != 0;
  if (family == Family::integer) return static_cast<std::int64_t>(one.max);
  if (one.nans > 0) return std::numeric_limits<double>::quiet_NaN();
  const bool is_negative = (element.back() & std::byte{0x80}) != std::byte{0};
  return one.finite > 0 ? one.max
                        : std::copysign(std::numeric_limits<double>::infinity(), is_negative ? -1 : 1);
}

std::string number_text(const TreeRow::Value& value, bool is_single_precision = false) {
  if (const auto* flag = std::get_if<bool>(&value)) return *flag ? "True" : "False";
  if (const auto* whole = std::get_if<std::int64_t>(&value)) return std::to_string(*whole);
  if (const auto* real = std::get_if<double>(&value))
    return is_single_precision ? float_text(static_cast<float>(*real)) : float_text(*real);
  const auto* digits = std::get_if<std::string>(&value);
  return digits != nullptr ? shortened(*digits, kLongestValue) : "";
}

/// Shows the values too if they are at hand, and few or in one row.
std::string describe_array(const Document& document, const NumpyValue& array) {
  std::string type = describe_numpy_value(document.graph, array);
  if (array.shape.size() > 1 || array.nbytes == 0 || document.graph.is(array.data, Kind::file)) return type;
  const std::uint64_t count = element_count(array.shape);
  std::string values;
  for (std::uint64_t i = 0; i < std::min<std::uint64_t>(count, kPreviewedItems); ++i) {
    const std::string value = number_text(numpy_element(document, array, i), array.type.size < 8);
    if (value.empty()) return type;
    values += (i == 0 ? "" : ", ") + value;
  }
  return array.shape.empty() ? text("{} ({})", values, type)
                             : text("{}: {}{}", type, values, count > kPreviewedItems ? ", ..." : "");
}

/// Returns the name of an object's class. Old protocols make an object by a call that is given its class.
std::string class_of(const Graph& graph, NodeId object) {
  NodeId maker = graph.object(object).callable;
  if (graph.is_global(maker, "copyreg", "_reconstructor") && !graph.items(graph.object(object).args).empty())
    maker = graph.items(graph.object(object).args).front();
  const std::optional<GlobalName> named = global_named_by(graph, maker);
  return named ? shortened(demangled(escaped(text("{}.{}", named->module, named->name))), 2 * kLongestValue)
               : class_name(graph, object);
}

std::optional<std::string> spell_leaf(const Document& document, NodeId node) {
  const Graph& graph = document.graph;
  if (node == Graph::kNone) return "None";
  if (graph.kind(node) <= Kind::big_integer) return number_text(plain_value(document, node));
  if (graph.kind(node) <= Kind::old_string) return quoted_start(graph.bytes(node));
  if (const std::optional<Device> device = as_device(graph, node))
    return text("torch.device({})", quoted_start(device->str()));
  if (const std::optional<NumpyType> type = as_numpy_type(graph, node))
    return text("numpy.dtype({})", quoted_start(type->dtype ? to_string(*type->dtype) : type->code));
  const std::optional<GlobalName> named = global_named_by(graph, node);
  if (!named) return std::nullopt;
  return shortened(escaped(text("{}.{}", named->module, named->name)), 2 * kLongestValue);
}

// NOLINTNEXTLINE(misc-no-recursion): the depth is limited.
bool spell(const Document& document, NodeId node, std::size_t depth, std::string& out) {
  const Graph& graph = document.graph;
  if (const std::optional<std::string> leaf = spell_leaf(document, node))
    return (out += *leaf).size() <= kLongestValue;
  if (const NodeId wrapped = omegaconf_attribute(graph, node, "_val"); wrapped != kNoNode)
    return depth < kDeepestValue && spell(document, wrapped, depth + 1, out);
  if (const auto scalar = comparable_numpy_value(document, node)) {
    const std::string number =
        scalar->is_scalar ? number_text(plain_value(document, node), scalar->type.size < 8) : "";
    return depth > 0 && !number.empty() && (out += number).size() <= kLongestValue;
  }
  std::string_view brackets = graph.is(node, Kind::list) ? "[]" : graph.is(node, Kind::tuple) ? "()" : "{}";
  const bool is_tuple = graph.is(node, Kind::tuple);
  if (graph.is(node, Kind::object)) {
    const Object& call = graph.object(node);
    if (call.state != kNoNode || call.items != kNoNode || call.pairs != kNoNode || call.kwargs != kNoNode)
      return false;
    out += class_of(graph, node);
    node = call.args;
    brackets = "()";
  } else if (graph.kind(node) >= Kind::set && graph.kind(node) <= Kind::dict && graph.items(node).empty()) {
    return (out += graph.is(node, Kind::dict) ? "{}" : type_name(graph, node) + "()").size() <= kLongestValue;
  }
  if (!is_sequence_node(graph, node) || depth == kDeepestValue) return false;
  out += brackets.front();
  for (const NodeId& item : graph.items(node)) {
    if (&item != graph.items(node).data()) out += ", ";
    if (!spell(document, item, depth + 1, out)) return false;
  }
  if (is_tuple && graph.items(node).size() == 1) out += ',';
  return (out += brackets.back()).size() <= kLongestValue;
}

std::string describe_tensor(const Document& document, NodeId node) {
  const Graph& graph = document.graph;
  const std::string device = shortened(escaped(device_of(document, node).str()), 24);
  if (graph.is(node, Kind::storage))
    return text("{} storage on {}",
                graph.storage(node).dtype ? to_string(*graph.storage(node).dtype) : "untyped", device);
  const Tensor& tensor = graph.tensor(node);
  std::string out = text("{} {} on {}", to_string(tensor.dtype), shape_text(tensor.shape), device);
  if (tensor.kind != TensorKind::dense && tensor.kind != TensorKind::meta &&
      tensor.kind != TensorKind::wrapper)
    out += text(", {}", to_string(tensor.kind));
  if (tensor.subclass != kNoNode && !graph.is_global(tensor.subclass, "torch", "Tensor"))
    out += ", " + shortened(class_name(graph, tensor.subclass), 2 * kLongestValue);
  return tensor.parameter ? out + ", Parameter" : out;
}

std::string describe_container(const Document& document, NodeId node) {
  const Graph& graph = document.graph;
  if (const NodeId dict = graph.mapping(node); dict != kNoNode) {
    const std::string type = graph.is_call(node, "collections", "OrderedDict") ? "OrderedDict"
                             : dict == node                                    ? "dict"
                                                                               : class_of(graph, node);
    return text("{} of {}", type, grouped(graph.items(dict).size() / 2));
  }
  if (graph.is(node, Kind::object)) {
    const NodeId items = graph.object(node).items;
    return items == kNoNode ? class_of(graph, node)
                            : text("{} of {}", class_of(graph, node), grouped(graph.items(items).size()));
  }
  if (!is_sequence_node(graph, node)) return type_name(graph, node);
  const std::span<const NodeId> items = graph.items(node);
  std::string out = text("{} of {}", type_name(graph, node), grouped(items.size()));
  if (!is_plain_sequence(graph, node)) return out;
  for (std::size_t i = 0; i < kPreviewedItems && out.size() < kLongestValue; ++i)
    out += text("{} {}", i == 0 ? ':' : ',', spell_leaf(document, items[i]).value_or(""));
  return out + ", ...";
}

}  // namespace

TreeRow::Value plain_value(const Document& document, NodeId node) {
  const Graph& graph = document.graph;
  switch (graph.kind(node)) {
    case Kind::boolean: return node == Graph::kTrue;
    case Kind::integer: return graph.integer(node);
    case Kind::real: return graph.real(node);
    case Kind::big_integer:
      return big_integer_to_decimal(graph.bytes(node)).value_or("an integer of thousands of digits");
    case Kind::string:
    case Kind::old_string: return std::string(graph.bytes(node));
    default: break;
  }
  if (const std::optional<Device> device = as_device(graph, node)) return device->str();
  const std::optional<NumpyValue> array = comparable_numpy_value(document, node);
  return array && array->shape.empty() ? numpy_element(document, *array, 0) : TreeRow::Value();
}

std::optional<std::string> spelled_in_full(const Document& document, NodeId node) {
  std::string out;
  return spell(document, node, 0, out) ? std::optional(out) : std::nullopt;
}

bool is_plain_sequence(const Graph& graph, NodeId node) {
  return is_sequence_node(graph, node) && graph.items(node).size() > 2 * kPreviewedItems &&
         std::ranges::all_of(graph.items(node),
                             [&](NodeId item) { return graph.kind(item) <= Kind::old_string; });
}

std::string value_summary(const Document& document, NodeId node) {
  const Graph& graph = document.graph;
  if (std::optional<std::string> leaf = spell_leaf(document, node)) return std::move(*leaf);
  if (const std::optional<NumpyValue> array = comparable_numpy_value(document, node))
    return describe_array(document, *array);
  if (std::optional<std::string> spelled = spelled_in_full(document, node)) return std::move(*spelled);
  if (graph.is(node, Kind::tensor) || graph.is(node, Kind::storage)) return describe_tensor(document, node);
  return describe_container(document, node);
}

}  // namespace ferry::detail
