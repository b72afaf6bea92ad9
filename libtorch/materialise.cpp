#include "materialise.h"

#include <ATen/ops/_empty_affine_quantized.h>
#include <ATen/ops/_empty_per_channel_affine_quantized.h>
#include <ATen/ops/_validate_sparse_compressed_tensor_args.h>
#include <ATen/ops/_validate_sparse_coo_tensor_args.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/sparse_compressed_tensor.h>
#include <ATen/ops/sparse_coo_tensor.h>

#include <algorithm>
#include <unordered_map>

#include "base/big_integer.h"
#include "base/fail.h"
#include "bridge.h"
#include "formats/nested/nested_output.h"
#include "graph/outline.h"
#include "graph/values.h"
#include "io/sources/layout_source.h"
#include "storages.h"
#include "value_items.h"

namespace ferry::detail {
namespace {

c10::IntArrayRef to_ints(Dims dims) { return {dims.data(), dims.size()}; }

class TensorBuilder {
 public:
  TensorBuilder(const Document& document, std::vector<c10::Storage> storages)
      : graph_(document.graph), storages_(std::move(storages)) {}

  /// Returns an undefined tensor for the kinds that LibTorch has no class for.
  at::Tensor build(NodeId node) {
    at::Tensor& built = built_[node];
    if (!built.defined())
      built = graph_.is(node, Kind::storage) ? whole(graph_.storage(node)) : make(node, graph_.tensor(node));
    return built;
  }

 private:
  at::Tensor over(StorageId id, DType dtype) const {
    return at::empty({0}, at::TensorOptions(to_torch(dtype)).device(storages_[id].device()));
  }

  at::Tensor whole(const StorageRef& storage) const {
    return over(storage.id, storage.dtype.value_or(DType::uint8)).set_(storages_[storage.id]);
  }

  at::Tensor make(NodeId node, const Tensor& tensor) {
    at::Tensor result;
    if (tensor.kind == TensorKind::sparse) return sparse(node, tensor);
    if (tensor.kind == TensorKind::meta) {
      result = at::empty_strided(to_ints(tensor.shape), to_ints(tensor.strides),
                                 at::TensorOptions(to_torch(tensor.dtype)).device(at::kMeta));
    } else if (tensor.storage != kNoStorage) {
      result = tensor.kind == TensorKind::quantized ? quantized(tensor) : over(tensor.storage, tensor.dtype);
      result.set_(storages_[tensor.storage], tensor.offset, to_ints(tensor.shape), to_ints(tensor.strides));
      if (tensor.conjugate) result._set_conj(true);
      if (tensor.negative) result._set_neg(true);
    }
    if (result.defined() && tensor.requires_grad) result.set_requires_grad(true);
    return result;
  }

  /// The parameters are (scheme, scale, zero point), or (scheme, scales, zero points, axis).
  at::Tensor quantized(const Tensor& tensor) {
    const std::span<const NodeId> parts = graph_.items(tensor.parts);
    const auto options = at::TensorOptions(to_torch(tensor.dtype)).device(storages_[tensor.storage].device());
    if (parts.size() == 3 && graph_.is(parts[1], Kind::real) && graph_.is(parts[2], Kind::integer)) {
      return at::_empty_affine_quantized({0}, options, graph_.real(parts[1]), graph_.integer(parts[2]));
    }
    const auto is_dense = [&](NodeId part) {
      return graph_.is(part, Kind::tensor) && graph_.tensor(part).kind == TensorKind::dense;
    };
    TORCH_CHECK(
        parts.size() == 4 && is_dense(parts[1]) && is_dense(parts[2]) && graph_.is(parts[3], Kind::integer),
        "its quantizer is unknown");
    const at::Tensor scales = build(parts[1]);
    const at::Tensor zero_points = build(parts[2]);
    const std::int64_t axis = graph_.integer(parts[3]);
    TORCH_CHECK(scales.numel() == to_ints(tensor.shape).at(static_cast<std::size_t>(axis)) &&
                    zero_points.numel() == scales.numel(),
                "it lacks a scale for each channel");
    return at::_empty_per_channel_affine_quantized({0}, scales, zero_points, axis, options);
  }

  /// This validates the indices, since wrong ones would let later operations write anywhere.
  at::Tensor sparse(NodeId node, const Tensor& tensor) {
    // The parts are the values, followed by the index tensors in reverse order.
    const std::vector<NodeId> parts = inner_tensors(graph_, node);
    TORCH_CHECK(parts.size() == 2 || parts.size() == 3, "it has neither two nor three parts");
    const at::Tensor values = build(parts.front());
    const c10::IntArrayRef shape = to_ints(tensor.shape);
    if (parts.size() == 2) {
      if (!values.is_meta()) at::_validate_sparse_coo_tensor_args(build(parts[1]), values, shape);
      return at::sparse_coo_tensor(build(parts[1]), values, shape, values.options().layout(at::kSparse));
    }
    const c10::Layout layout = compressed_layout(graph_.items(tensor.parts).front());
    if (!values.is_meta())
      at::_validate_sparse_compressed_tensor_args(build(parts[2]), build(parts[1]), values, shape, layout);
    return at::sparse_compressed_tensor(build(parts[2]), build(parts[1]), values, shape,
                                        values.options().layout(layout));
  }

  c10::Layout compressed_layout(NodeId call) const {
    const auto names = [&](std::string_view name) {
      const std::span<const NodeId> args =
          graph_.is(call, Kind::object) ? graph_.items(graph_.object(call).args) : std::span<const NodeId>();
      return !args.empty() && graph_.is_string(args[0], name);
    };
    return names("torch.sparse_csc")   ? at::kSparseCsc
           : names("torch.sparse_bsr") ? at::kSparseBsr
           : names("torch.sparse_bsc") ? at::kSparseBsc
                                       : at::kSparseCsr;
  }

  const Graph& graph_;
  std::vector<c10::Storage> storages_;
  std::unordered_map<NodeId, at::Tensor> built_;
};

class ValueBuilder {
 public:
  ValueBuilder(const Outline& outline, std::vector<c10::Storage> storages)
      : outline_(outline),
        graph_(outline.document().graph),
        tensors_(outline.document(), std::move(storages)),
        values_(outline.size()) {}

  /// Builds each entry after its children, without recursion.
  c10::IValue run() {
    std::vector<EntryId> open;
    for (EntryId id = 0; id <= outline_.size(); ++id) {
      for (; !open.empty() && outline_[open.back()].end <= id; open.pop_back())
        values_[open.back()] = build(open.back());
      open.push_back(id);
      if (id < outline_.size() && outline_[id].file != kNoNode) id = outline_[id].end - 1;
    }
    return values_.front();
  }

 private:
  c10::IValue build(EntryId id) {
    const Entry& entry = outline_[id];
    if (entry.file != kNoNode || graph_.is(entry.node, Kind::file)) {
      const Document& document = outline_.document();
      return read_layout(document.name,
                         plan_bytes(document, entry.file != kNoNode ? entry.file : entry.node).layout);
    }
    // A reference to an enclosing container becomes None, since reference counting cannot free a cycle.
    if (entry.same_as != kNoEntry && !outline_.is_tensor(id)) return values_[entry.same_as];
    const NodeId node = entry.node;
    switch (graph_.kind(node)) {
      case Kind::none: return {};
      case Kind::boolean: return node == Graph::kTrue;
      case Kind::integer: return graph_.integer(node);
      case Kind::real: return graph_.real(node);
      case Kind::big_integer: return big_integer_to_decimal(graph_.bytes(node)).value_or("");
      case Kind::string:
      case Kind::old_string:
      case Kind::bytes:
      case Kind::bytearray: return std::string(graph_.bytes(node));
      case Kind::global: return class_name(graph_, node);
      case Kind::tuple: return c10::ivalue::Tuple::create(list(id).vec());
      case Kind::list:
      case Kind::set:
      case Kind::frozenset: return list(id);
      case Kind::storage:
      case Kind::tensor: return tensor(id);
      default: break;
    }
    const std::optional<Device> device = as_device(graph_, node);
    return device ? c10::IValue(device->str()) : dict(id);
  }

  c10::impl::GenericList list(EntryId id) const {
    c10::impl::GenericList items(c10::AnyType::get());
    for (const EntryId child : outline_.children(id)) items.push_back(values_[child]);
    return items;
  }

  c10::IValue dict(EntryId id) const {
    c10::impl::GenericDict items = new_dict();
    for (const EntryId child : outline_.children(id)) {
      const Segment& segment = outline_[child].segment;
      if (outline_[child].slot == Entry::Slot::attribute && segment.is_name("_metadata"))
        continue;  // It is not one of a state dict's keys.
      const bool is_int = segment.type == Segment::Type::index && segment.text.empty();
      const std::string name =
          segment.type == Segment::Type::special ? '<' + segment.plain() + '>' : segment.plain();
      items.insert_or_assign(is_int ? c10::IValue(segment.number) : c10::IValue(name), values_[child]);
    }
    return items;
  }

  c10::IValue tensor(EntryId id) {
    const Entry& entry = outline_[id];
    try {
      if (at::Tensor built = tensors_.build(entry.node); built.defined()) return built;
    } catch (const c10::OutOfMemoryError&) {
      throw;
    } catch (const c10::Error& error) {
      fail(ErrorKind::unsupported,
           c10::str("the tensor ", outline_.path(id), " of ", outline_.document().name,
                    " cannot be built: ", error.msg()),
           "Drop it to load the rest.");
    }
    if (entry.same_as != kNoEntry) return values_[entry.same_as];
    if (entry.end > id + 1) return dict(id);  // A wrapper or a jagged tensor has its data in its attributes.
    c10::impl::GenericList parts(c10::AnyType::get());
    for (const NodeId part : inner_tensors(graph_, entry.node)) parts.push_back(tensors_.build(part));
    return parts;
  }

  const Outline& outline_;
  const Graph& graph_;
  TensorBuilder tensors_;
  std::vector<c10::IValue> values_;
};

}  // namespace

Value materialise(const Document& document, const std::vector<Device>& saved) {
  const Outline outline(document);
  return ValueBuilder(outline, read_torch_storages(document, saved)).run();
}

}  // namespace ferry::detail
