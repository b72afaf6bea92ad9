#include "formats/torch/lift_tensors.h"

#include <algorithm>
#include <array>

#include "base/dtype_table.h"
#include "base/fail.h"
#include "base/limits.h"
#include "formats/torch/arguments.h"
#include "formats/torch/host_copies.h"
#include "graph/values.h"

namespace ferry::detail {
namespace {

/// If lifting returns nullopt, the call stays an object node. The tensors among its arguments are still
/// listed.
using Lifted = std::optional<Tensor>;

/// A real tensor has few parts. This limit keeps inner_tensors() cheap on any input.
constexpr std::size_t kMaxParts = 32;

Lifted lift_call(Document& document, NodeId callable, NodeId args, bool may_nest);

/// Hooks are saved as an empty OrderedDict or None, except by very old versions.
NodeId kept_hooks(const Graph& graph, NodeId hooks) {
  if (graph.is_call(hooks, "collections", "OrderedDict")) {
    const Object& dict = graph.object(hooks);
    if (dict.pairs == kNoNode && dict.state == kNoNode && dict.args == Graph::kEmptyTuple) return kNoNode;
  }
  const bool empty = hooks == Graph::kNone || (graph.is(hooks, Kind::dict) && graph.items(hooks).empty());
  return empty ? kNoNode : hooks;
}

void read_lazy_bits(const Arguments& args, std::size_t index, Tensor& tensor) {
  const Graph& graph = args.graph();
  if (index >= args.size() || args.node(index) == Graph::kNone) return;
  const std::span<const NodeId> pairs = graph.items(args.node(index, Kind::dict));
  for (std::size_t i = 0; i < pairs.size(); i += 2) {
    // PyTorch sets a bit if its key is present, whatever the value.
    if (graph.is_string(pairs[i], "conj")) {
      tensor.conjugate = true;
    } else if (graph.is_string(pairs[i], "neg")) {
      tensor.negative = true;
    } else {
      tensor.backend_metadata = args.node(index);
    }
  }
  if (pairs.size() > 2 * kMaxParts) args.malformed();
}

/// The arguments are (storage, offset, size, stride, ...).
Tensor view(const Arguments& args) {
  const StorageRef& storage = args.graph().storage(args.node(0, Kind::storage));
  return {.dtype = storage.dtype.value_or(DType::uint8),
          .shape = args.dims(2),
          .strides = args.dims(3),
          .offset = args.count(1),
          .storage = storage.id};
}

Lifted dense_v1(const Arguments& args) {
  args.expect(4, 4);
  return view(args);
}

Tensor dense_with_grad(const Arguments& args, std::size_t bits_index) {
  args.expect(bits_index, bits_index + 1);
  Tensor tensor = view(args);
  tensor.requires_grad = args.flag(4);
  tensor.hooks = kept_hooks(args.graph(), args.node(5));
  read_lazy_bits(args, bits_index, tensor);
  return tensor;
}

Lifted dense_v2(const Arguments& args) { return dense_with_grad(args, 6); }

Lifted dense_v3(const Arguments& args) {
  Tensor tensor = dense_with_grad(args, 7);
  tensor.dtype = args.dtype(6);
  return tensor;
}

Lifted quantized(const Arguments& args) {
  args.expect(7, 7);
  Tensor tensor = view(args);
  tensor.kind = TensorKind::quantized;
  tensor.parts = args.node(4, Kind::tuple);
  tensor.requires_grad = args.flag(5);
  tensor.hooks = kept_hooks(args.graph(), args.node(6));
  if (facts(tensor.dtype).family != Family::quantized) args.malformed();
  return tensor;
}

Lifted meta(const Arguments& args) {
  args.expect(4, 4);
  return Tensor{.kind = TensorKind::meta,
                .dtype = args.dtype(0),
                .requires_grad = args.flag(3),
                .shape = args.dims(1),
                .strides = args.dims(2)};
}

/// Returns true for a tensor that can be a part of another.
bool is_plain(const Graph& graph, NodeId node) {
  return graph.is(node, Kind::tensor) && graph.tensor(node).kind == TensorKind::dense;
}

/// The arguments are (layout, (indices..., values, size[, is_coalesced])).
Lifted sparse(const Arguments& args) {
  args.expect(2, 2);
  const Graph& graph = args.graph();
  const Arguments data = args.nested(1);
  data.expect(3, 4);
  const std::size_t values = graph.is(data.node(2), Kind::tensor) ? 2 : 1;
  for (std::size_t i = 0; i <= values; ++i) {
    if (!is_plain(graph, data.node(i))) return std::nullopt;
  }
  return Tensor{.kind = TensorKind::sparse,
                .dtype = graph.tensor(data.node(values)).dtype,
                .shape = data.dims(values + 1),
                .parts = args.tuple()};
}

/// The arguments are (values, sizes, strides, offsets). The last three always live on the CPU.
Lifted nested(const Arguments& args) {
  args.expect(4, 4);
  Graph& graph = args.graph();
  if (!std::ranges::all_of(graph.items(args.tuple()), [&](NodeId part) { return is_plain(graph, part); })) {
    return std::nullopt;
  }
  for (std::size_t i = 1; i < 4; ++i)
    args.document().storages[graph.tensor(args.node(i)).storage].host_only = true;
  const Dims table = graph.tensor(args.node(1)).shape;
  std::vector<std::int64_t> shape{0};
  if (table.size() == 2 && table[1] < std::int64_t{kMaxDimensions}) {
    shape.assign(static_cast<std::size_t>(table[1]) + 1, -1);
    shape.front() = table[0];
  }
  return Tensor{.kind = TensorKind::nested,
                .dtype = graph.tensor(args.node(0)).dtype,
                .shape = graph.keep(shape),
                .parts = args.tuple()};
}

/// The arguments are ({"values": ..., "offsets": ..., "_ragged_idx": ...},).
Lifted jagged(const Arguments& args) {
  args.expect(1, 1);
  Graph& graph = args.graph();
  const NodeId fields = args.node(0, Kind::dict);
  if (graph.items(fields).size() > kMaxParts) args.malformed();
  const NodeId values = graph.find(fields, "values");
  const NodeId offsets = graph.find(fields, "offsets");
  if (!is_plain(graph, values) || !is_plain(graph, offsets)) return std::nullopt;
  std::vector<std::int64_t> shape{
      std::max<std::int64_t>(1, std::int64_t(element_count(graph.tensor(offsets).shape))) - 1};
  shape.insert(shape.end(), graph.tensor(values).shape.begin(), graph.tensor(values).shape.end());
  const NodeId index = graph.find(fields, "_ragged_idx");
  const std::int64_t ragged = graph.is(index, Kind::integer) ? graph.integer(index) : 1;
  if (ragged < 1 || ragged >= std::ssize(shape)) args.malformed();
  shape[static_cast<std::size_t>(ragged)] = -1;
  return Tensor{.kind = TensorKind::nested,
                .dtype = graph.tensor(values).dtype,
                .shape = graph.keep(shape),
                .parts = args.tuple()};
}

/// The arguments are (class, dtype, size, stride, offset, layout, device, requires_grad).
Lifted wrapper(const Arguments& args) {
  args.expect(8, 8);
  return Tensor{
      .kind = TensorKind::wrapper, .dtype = args.dtype(1), .shape = args.dims(2), .parts = args.tuple()};
}

/// The arguments are (data, requires_grad, hooks, state), or the first two or three of them.
Lifted parameter(const Arguments& args) {
  const Graph& graph = args.graph();
  if (args.size() < 2 || args.size() > 4 || !graph.is(args.node(0), Kind::tensor)) return std::nullopt;
  Tensor tensor = graph.tensor(args.node(0));
  if (tensor.parameter || tensor.subclass != kNoNode || tensor.hooks != kNoNode) return std::nullopt;
  tensor.parameter = true;
  tensor.requires_grad = args.flag(1);
  if (args.size() > 2) tensor.hooks = kept_hooks(graph, args.node(2));
  if (args.size() > 3) tensor.state = args.node(3);
  return tensor;
}

/// The arguments are (function, class, the function's arguments, state).
template <bool OldForm>
Lifted subclass(const Arguments& args) {
  args.expect(4, 4);
  Lifted tensor = lift_call(args.document(), args.node(0), args.node(2), false);
  if (!tensor) return std::nullopt;
  tensor->subclass = args.node(1);
  tensor->state = args.node(3);
  tensor->old_subclass_form = OldForm;
  return tensor;
}

struct Rebuilder {
  std::string_view global;
  Lifted (*lift)(const Arguments&);
  bool wraps = false;  ///< If true, the call adds a class or attributes to a tensor that another call makes.
};

constexpr auto kRebuilders = std::to_array<Rebuilder>({
    {"torch._utils\n_rebuild_tensor_v2", dense_v2},
    {"torch._utils\n_rebuild_tensor_v3", dense_v3},
    {"torch._utils\n_rebuild_tensor", dense_v1},
    {"torch._utils\n_rebuild_qtensor", quantized},
    {"torch._utils\n_rebuild_meta_tensor_no_storage", meta},
    {"torch._utils\n_rebuild_sparse_tensor", sparse},
    {"torch._utils\n_rebuild_sparse_csr_tensor", sparse},
    {"torch._utils\n_rebuild_nested_tensor", nested},
    {"torch.nested._internal.nested_tensor\n_rebuild_njt", jagged},
    {"torch._utils\n_rebuild_wrapper_subclass", wrapper},
    {"torch._utils\n_rebuild_device_tensor_from_cpu_tensor",
     [](const Arguments& a) -> Lifted { return tensor_from_cpu_copy(a); }},
    {"torch._utils\n_rebuild_device_tensor_from_numpy",
     [](const Arguments& a) -> Lifted { return tensor_from_numpy_copy(a); }},
    {"torch._utils\n_rebuild_xla_tensor",
     [](const Arguments& a) -> Lifted { return tensor_from_numpy_copy(a); }},
    {"torch._utils\n_rebuild_parameter", parameter, true},
    {"torch._utils\n_rebuild_parameter_with_state", parameter, true},
    {"torch.nn.parameter\nParameter", parameter, true},
    {"torch._tensor\n_rebuild_from_type_v2", subclass<false>, true},
    {"torch._tensor\n_rebuild_from_type", subclass<true>, true},
    {"torch.tensor\n_rebuild_from_type", subclass<true>, true},
});

bool fits(const Tensor& tensor, std::uint64_t storage_bytes) {
  const auto width = static_cast<std::int64_t>(item_size(tensor.dtype));
  if (element_count(tensor.shape) == 0) return multiply_add(tensor.offset, width).has_value();
  std::optional<std::int64_t> last = tensor.offset;
  for (std::size_t i = 0; i < tensor.shape.size() && last; ++i) {
    last = multiply_add(tensor.shape[i] - 1, tensor.strides[i], *last);
  }
  if (!last || !multiply_add(*last, width, width)) return false;
  const Extent viewed = viewed_bytes(tensor);
  return viewed.offset + viewed.size <= storage_bytes;
}

void check(const Arguments& args, const Tensor& tensor) {
  const Document& document = args.document();
  if (tensor.parts != kNoNode) {
    const auto is_long = [&graph = document.graph](NodeId part) {
      return (graph.is(part, Kind::tuple) || graph.is(part, Kind::dict)) &&
             graph.items(part).size() > kMaxParts;
    };
    const bool searched = tensor.kind != TensorKind::wrapper;
    if (is_long(tensor.parts) ||
        (searched && std::ranges::any_of(document.graph.items(tensor.parts), is_long))) {
      args.malformed();
    }
  }
  if (tensor.kind == TensorKind::sparse || tensor.kind == TensorKind::nested) return;
  if (!is_countable(tensor.shape, tensor.dtype)) {
    fail_damaged(document.name,
                 text("it holds a tensor of the impossible shape {}", shape_text(tensor.shape)));
  }
  if (tensor.kind != TensorKind::wrapper && tensor.shape.size() != tensor.strides.size()) args.malformed();
  if (tensor.storage == kNoStorage) return;
  const std::uint64_t available = document.storages[tensor.storage].blob.size();
  if (fits(tensor, available)) return;
  fail_damaged(document.name,
               text("a {} tensor of shape {}, strides {} and offset {} reaches beyond its storage of {}",
                    to_string(tensor.dtype), shape_text(tensor.shape), shape_text(tensor.strides),
                    tensor.offset, counted(available, "byte")));
}

Lifted lift_call(Document& document, NodeId callable, NodeId args, bool may_nest) {
  const Graph& graph = document.graph;
  if (!graph.is(callable, Kind::global)) return std::nullopt;
  const auto* rebuilder = std::ranges::find(kRebuilders, graph.bytes(callable), &Rebuilder::global);
  if (rebuilder == kRebuilders.end() || (rebuilder->wraps && !may_nest)) return std::nullopt;
  const Arguments arguments(document, graph.global_name(callable), args);
  Lifted tensor = rebuilder->lift(arguments);
  if (!tensor || rebuilder->wraps) return tensor;
  if (tensor->parts == args) tensor->rebuild = callable;
  check(arguments, *tensor);
  return tensor;
}

/// Before PyTorch 0.4, a class was called with no arguments and its object then got a state. That is (data,
/// grad, hooks, requires_grad, volatile) for a Variable or Parameter, and a view's arguments for a tensor.
/// PyTorch ignores the gradient.
Lifted lift_from_state(Document& document, const Object& call) {
  const Graph& graph = document.graph;
  if (!graph.is(call.state, Kind::tuple) || !graph.items(call.args).empty() || call.kwargs != kNoNode ||
      call.items != kNoNode || call.pairs != kNoNode || call.setter != kNoNode)
    return std::nullopt;
  const bool is_parameter = graph.is_global(call.callable, "torch.nn.parameter", "Parameter");
  if (!is_parameter && !graph.is_global(call.callable, "torch", "Tensor") &&
      !graph.is_global(call.callable, "torch.autograd.variable", "Variable"))
    return std::nullopt;
  const Arguments state(document, graph.global_name(call.callable), call.state);
  Tensor tensor;
  if (state.size() == 4 && graph.is(state.node(0), Kind::storage)) {
    tensor = view(state);
    tensor.requires_grad = is_parameter;
    check(state, tensor);
  } else if (state.size() == 5 && is_plain(graph, state.node(0)) &&
             kept_hooks(graph, state.node(2)) == kNoNode) {
    tensor = graph.tensor(state.node(0));
    if (tensor.parameter || tensor.subclass != kNoNode || tensor.hooks != kNoNode) return std::nullopt;
    tensor.requires_grad = state.flag(3);
  } else {
    return std::nullopt;
  }
  tensor.parameter = is_parameter;
  return tensor;
}

/// Turns a tensor on a legacy storage view into a view of the base storage, so that they still share memory.
void rebase(Tensor& tensor, const StorageViews& views) {
  const auto found = views.find(tensor.storage);
  if (found == views.end() || found->second.range.offset % item_size(tensor.dtype) != 0) return;
  if (element_count(tensor.shape) == 0 || facts(tensor.dtype).per_byte > 1) return;
  tensor.storage = found->second.base;
  tensor.offset += static_cast<std::int64_t>(found->second.range.offset / item_size(tensor.dtype));
}

}  // namespace

void lift_tensors(Document& document, NodeId first, const StorageViews& views) {
  Graph& graph = document.graph;
  const std::size_t end = graph.size();
  const auto replace = [&](NodeId node, Lifted tensor) {
    if (!tensor) return;
    rebase(*tensor, views);
    graph.replace(node, graph.add_tensor(*tensor));
  };
  // Arguments have lower node ids than their call, so inner tensors are lifted first.
  for (NodeId node = first; node < end; ++node) {
    if (graph.kind(node) != Kind::object) continue;
    const Object& call = graph.object(node);
    const bool altered = call.state != kNoNode || call.items != kNoNode || call.pairs != kNoNode;
    if (altered || call.call != Object::Call::reduce) continue;
    replace(node, lift_call(document, call.callable, call.args, true));
  }
  // A state follows its object, so here the inner tensors have the higher ids.
  for (auto node = static_cast<NodeId>(end); node-- > first;) {
    if (graph.kind(node) == Kind::object) replace(node, lift_from_state(document, graph.object(node)));
  }
}

}  // namespace ferry::detail
