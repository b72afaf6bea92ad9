#include "load/allowlist.h"

#include <algorithm>
#include <array>
#include <initializer_list>
#include <utility>
#include <vector>

#include "base/dtype_table.h"
#include "base/fail.h"
#include "graph/children.h"
#include "graph/values.h"

namespace ferry::detail {
namespace {

using Args = std::span<const NodeId>;

bool is_one_of(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

bool all_are(const Graph& graph, Args nodes, Kind kind) {
  return std::ranges::all_of(nodes, [&](NodeId node) { return graph.is(node, kind); });
}

bool is_text(const Graph& graph, NodeId node) {
  return graph.is(node, Kind::string) || graph.is(node, Kind::old_string);
}

bool is_builtin_type(const Graph& graph, NodeId node) {
  if (!graph.is(node, Kind::global)) return false;
  const std::string_view name = graph.global_name(node);
  if (graph.global_module(node) == "collections") return is_one_of(name, {"OrderedDict", "Counter"});
  return graph.global_module(node) == "builtins" &&
         is_one_of(name, {"bool", "bytearray", "bytes", "complex", "dict", "float", "frozenset", "int",
                          "list", "set", "str", "tuple"});
}

bool no_args(const Graph& /*graph*/, Args args) { return args.empty(); }
bool one_dict(const Graph& graph, Args args) { return args.size() <= 1 && all_are(graph, args, Kind::dict); }
bool one_string(const Graph& graph, Args args) { return args.size() == 1 && graph.is(args[0], Kind::string); }
bool two_floats(const Graph& graph, Args args) {
  return args.size() == 2 && all_are(graph, args, Kind::real);
}

bool strings(const Graph& graph, Args args) {
  return std::ranges::all_of(args, [&](NodeId node) { return is_text(graph, node); });
}

bool builtin_factory(const Graph& graph, Args args) {
  return args.empty() || (args.size() == 1 && (args[0] == Graph::kNone || is_builtin_type(graph, args[0])));
}

bool sizes(const Graph& graph, Args args) {
  if (args.size() != 1) return args.empty();
  return (graph.is(args[0], Kind::tuple) || graph.is(args[0], Kind::list)) &&
         all_are(graph, graph.items(args[0]), Kind::integer);
}

struct Rule {
  std::string_view global;
  bool (*accepts)(const Graph&, Args);
  bool pairs = false;
  bool attributes = false;
};

constexpr auto kRules = std::to_array<Rule>({
    {"collections\nOrderedDict", no_args, true, true},
    {"collections\nCounter", one_dict, true},
    {"collections\ndefaultdict", builtin_factory, true},
    {"argparse\nNamespace", no_args, false, true},
    {"builtins\ncomplex", two_floats},
    {"torch\nSize", sizes},
    {"torch.serialization\n_get_layout", one_string},
});

bool is_path_class(const Graph& graph, NodeId global) {
  return is_one_of(graph.global_module(global), {"pathlib", "pathlib._local"}) &&
         is_one_of(graph.global_name(global),
                   {"Path", "PosixPath", "WindowsPath", "PurePath", "PurePosixPath", "PureWindowsPath"});
}

/// numpy 2 renamed `numpy.core` to `numpy._core`.
bool is_numpy_core(const Graph& graph, NodeId global, std::string_view module, std::string_view name) {
  return graph.global_name(global) == name &&
         is_one_of(graph.global_module(global),
                   {text("numpy.core.{}", module), text("numpy._core.{}", module)});
}

/// A dtype pickles as numpy.dtype(code, align, copy), with the state (version, order, subarray, names,
/// fields, size, alignment, flags...).
bool is_dtype_without_objects(const Graph& graph, NodeId node) {
  if (!graph.is_call(node, "numpy", "dtype")) return false;
  const Object& call = graph.object(node);
  const Args args = graph.items(call.args);
  if (args.empty() || !graph.is(args[0], Kind::string) || !graph.is(call.state, Kind::tuple)) return false;
  const std::string_view code = graph.bytes(args[0]);
  const Args state = graph.items(call.state);
  constexpr std::int64_t kHoldsObjects = 1;
  return code.find_first_of("biufcSUVMm") == 0 &&
         code.find_first_not_of("0123456789", 1) == std::string_view::npos && state.size() >= 8 &&
         graph.is(state[7], Kind::integer) && (graph.integer(state[7]) & kHoldsObjects) == 0;
}

bool is_data(const Graph& graph, NodeId node) { return is_text(graph, node) || is_bytes(graph, node); }

Allowed check_numpy_allowlist(const Graph& graph, NodeId node) {
  const Object& call = graph.object(node);
  const Args args = graph.items(call.args);
  const auto holds = [&](NodeId dtype, NodeId data) {
    return is_dtype_without_objects(graph, dtype) && is_data(graph, data);
  };
  if (call.pairs != kNoNode || !graph.global_module(call.callable).starts_with("numpy")) return Allowed::no;
  if (is_dtype_without_objects(graph, node)) return Allowed::numpy_dtype;
  if (is_numpy_core(graph, call.callable, "multiarray", "_reconstruct")) {
    // The state is (version, shape, dtype, fortran, data).
    const Args state = graph.is(call.state, Kind::tuple) ? graph.items(call.state) : Args();
    const bool plain = !args.empty() && graph.is_global(args[0], "numpy", "ndarray") && state.size() == 5 &&
                       holds(state[2], state[4]);
    return plain ? Allowed::numpy_array : Allowed::no;
  }
  if (call.state != kNoNode || args.size() < 2) return Allowed::no;
  if (is_numpy_core(graph, call.callable, "multiarray", "scalar") && args.size() == 2 &&
      holds(args[0], args[1])) {
    return Allowed::numpy_scalar;
  }
  const bool buffer =
      is_numpy_core(graph, call.callable, "numeric", "_frombuffer") && holds(args[1], args[0]);
  return buffer ? Allowed::numpy_buffer : Allowed::no;
}

}  // namespace

Allowed check_allowlist(const Graph& graph, NodeId object) {
  const Object& call = graph.object(object);
  if (!graph.is(call.callable, Kind::global) || call.kwargs != kNoNode || call.items != kNoNode ||
      call.setter != kNoNode) {
    return Allowed::no;
  }
  const auto* listed = std::ranges::find(kRules, graph.bytes(call.callable), &Rule::global);
  if (listed == kRules.end() && !is_path_class(graph, call.callable)) {
    return as_device(graph, object) ? Allowed::as_written : check_numpy_allowlist(graph, object);
  }
  const Rule rule = listed != kRules.end() ? *listed : Rule{{}, strings};
  const bool allowed = rule.accepts(graph, graph.items(call.args)) && (rule.pairs || call.pairs == kNoNode) &&
                       (call.state == kNoNode || (rule.attributes && is_plain_state(graph, call.state)));
  return allowed ? Allowed::as_written : Allowed::no;
}

bool is_allowed_value(const Graph& graph, NodeId global) {
  const std::string_view module = graph.global_module(global);
  const std::string_view name = graph.global_name(global);
  if (is_legacy_tensor_type(module, name)) return true;
  if (module == "torch") {
    return find_dtype(&DTypeFacts::name, name) ||
           is_one_of(name,
                     {"Tensor", "Size", "device", "per_tensor_affine", "per_tensor_symmetric",
                      "per_channel_affine", "per_channel_symmetric", "per_channel_affine_float_qparams"});
  }
  if (module == "numpy") {
    return is_one_of(name, {"bool", "bool_", "float16", "float32", "float64", "complex64", "complex128",
                            "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"});
  }
  return is_builtin_type(graph, global) || graph.is_global(global, "torch.nn.parameter", "Parameter");
}

bool writes_values(const Graph& graph, NodeId state) {
  if (state == kNoNode) return false;
  return std::ranges::any_of(attribute_dicts(graph, state), [&](NodeId dict) {
    return graph.find(dict, "real") != kNoNode || graph.find(dict, "imag") != kNoNode;
  });
}

bool is_plain_state(const Graph& graph, NodeId state) {
  if (state == kNoNode || state == Graph::kNone) return true;
  const std::vector<NodeId> dicts = attribute_dicts(graph, state);
  for (const NodeId dict : dicts) {
    const Args pairs = graph.items(dict);
    for (std::size_t i = 0; i < pairs.size(); i += 2) {
      const std::string_view name = graph.bytes(pairs[i]);
      if (name.starts_with("__") && name.ends_with("__")) return false;
    }
  }
  return !dicts.empty();
}

void check_hashable(const Graph& graph, NodeId key, std::uint64_t& budget, std::string_view file) {
  constexpr std::size_t kDeepestKey = 100;
  if (!graph.is(key, Kind::tuple)) return;
  std::vector<std::pair<NodeId, std::size_t>> pending{{key, 0}};
  while (!pending.empty()) {
    const auto [tuple, depth] = pending.back();
    pending.pop_back();
    const Args items = graph.items(tuple);
    if (depth > kDeepestKey || items.size() > budget)
      fail_limit(file, "the tuples that it uses as keys are too large or too deep");
    budget -= items.size();
    for (const NodeId item : items) {
      if (graph.is(item, Kind::tuple)) pending.emplace_back(item, depth + 1);
    }
  }
}

}  // namespace ferry::detail
