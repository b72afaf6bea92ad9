#include "graph/values.h"

#include <algorithm>

#include "base/dtype_table.h"
#include "base/limits.h"
#include "base/text.h"

namespace ferry::detail {
namespace {

/// Returns the size in bytes of `count` elements. Some dtypes pack several elements into a byte.
std::uint64_t packed_bytes(std::uint64_t count, DType dtype) {
  const DTypeFacts& type = facts(dtype);
  return (count * type.size + type.per_byte - 1) / type.per_byte;
}

std::uint64_t own_bytes(const Tensor& tensor) {
  return packed_bytes(element_count(tensor.shape), tensor.dtype);
}

}  // namespace

bool is_countable(Dims shape, DType dtype) {
  std::optional<std::int64_t> bytes = item_size(dtype);
  for (const std::int64_t size : shape) {
    if (bytes) bytes = multiply_add(*bytes, std::max<std::int64_t>(size, 1));
  }
  return bytes.has_value();
}

std::uint64_t element_count(Dims shape) {
  std::uint64_t count = 1;
  for (const std::int64_t size : shape) count *= static_cast<std::uint64_t>(size);
  return count;
}

std::vector<std::int64_t> contiguous_strides(Dims shape) {
  std::vector<std::int64_t> strides(shape.size(), 1);
  for (std::size_t i = shape.size(); i-- > 1;)
    strides[i - 1] = strides[i] * std::max<std::int64_t>(shape[i], 1);
  return strides;
}

bool is_contiguous(const Tensor& tensor) {
  if (element_count(tensor.shape) == 0) return true;
  std::int64_t expected = 1;
  for (std::size_t i = tensor.shape.size(); i-- > 0;) {
    if (tensor.shape[i] != 1 && tensor.strides[i] != expected) return false;
    expected *= tensor.shape[i];
  }
  return true;
}

Extent viewed_bytes(const Tensor& tensor) {
  if (element_count(tensor.shape) == 0) return {};
  std::int64_t last = tensor.offset;
  for (std::size_t i = 0; i < tensor.shape.size(); ++i) last += (tensor.shape[i] - 1) * tensor.strides[i];
  const DTypeFacts& type = facts(tensor.dtype);
  const std::uint64_t begin = static_cast<std::uint64_t>(tensor.offset) * type.size / type.per_byte;
  return {begin, packed_bytes(static_cast<std::uint64_t>(last) + 1, tensor.dtype) - begin};
}

std::vector<NodeId> inner_tensors(const Graph& graph, NodeId tensor) {
  const Tensor& outer = graph.tensor(tensor);
  std::vector<NodeId> inner;
  if (outer.parts == kNoNode || outer.kind == TensorKind::wrapper) return inner;
  const auto add = [&](NodeId node) {
    if (graph.is(node, Kind::tensor) && graph.tensor(node).kind == TensorKind::dense) inner.push_back(node);
  };
  for (const NodeId part : graph.items(outer.parts)) {
    add(part);
    if (graph.is(part, Kind::tuple) || graph.is(part, Kind::dict))
      std::ranges::for_each(graph.items(part), add);
  }
  // A sparse tensor is pickled with its values after its indices, and callers need the values first.
  if (outer.kind == TensorKind::sparse) std::ranges::reverse(inner);
  return inner;
}

StorageId own_storage(const Graph& graph, NodeId node) {
  if (graph.is(node, Kind::tensor)) return graph.tensor(node).storage;
  return graph.is(node, Kind::storage) ? graph.storage(node).id : kNoStorage;
}

std::vector<StorageId> storages_of(const Graph& graph, NodeId node) {
  std::vector<StorageId> storages;
  if (const StorageId own = own_storage(graph, node); own != kNoStorage) storages.push_back(own);
  if (!graph.is(node, Kind::tensor)) return storages;
  for (const NodeId inner : inner_tensors(graph, node)) {
    const StorageId id = graph.tensor(inner).storage;
    if (std::ranges::find(storages, id) == storages.end()) storages.push_back(id);
  }
  return storages;
}

Device device_of(const Document& document, NodeId node) {
  const Graph& graph = document.graph;
  if (const StorageId own = own_storage(graph, node); own != kNoStorage) return document.storages[own].device;
  const Tensor& tensor = graph.tensor(node);
  if (tensor.kind == TensorKind::wrapper) {
    const NodeId device = graph.items(tensor.parts)[kWrapperDevice];
    if (graph.is(device, Kind::string)) return Device::from_tag(graph.bytes(device));
    return as_device(graph, device).value_or(Device());
  }
  const std::vector<StorageId> storages = storages_of(graph, node);
  return storages.empty() ? Device::from_tag("meta") : document.storages[storages.front()].device;
}

std::uint64_t value_bytes(const Document& document, NodeId node) {
  const Graph& graph = document.graph;
  if (graph.is(node, Kind::storage)) return document.storages[graph.storage(node).id].blob.size();
  const Tensor& tensor = graph.tensor(node);
  if (tensor.kind != TensorKind::sparse && tensor.kind != TensorKind::nested) return own_bytes(tensor);
  std::uint64_t total = 0;
  for (const NodeId inner : inner_tensors(graph, node)) total += own_bytes(graph.tensor(inner));
  return total;
}

std::optional<Device> as_device(const Graph& graph, NodeId node) {
  if (!graph.is_call(node, "torch", "device")) return std::nullopt;
  const Object& call = graph.object(node);
  const std::span<const NodeId> args = graph.items(call.args);
  const bool bare = call.state == kNoNode && call.items == kNoNode && call.pairs == kNoNode;
  if (!bare || args.empty() || args.size() > 2 || !graph.is(args[0], Kind::string)) return std::nullopt;
  if (args.size() == 1) return Device::from_tag(graph.bytes(args[0]));
  if (!graph.is(args[1], Kind::integer)) return std::nullopt;
  return Device::from_tag(text("{}:{}", graph.bytes(args[0]), graph.integer(args[1])));
}

NodeId add_device(Graph& graph, const Device& device) {
  const std::optional<int> index = device.index();
  const NodeId args = index ? graph.add_tuple({graph.add_string(device.type()), graph.add_integer(*index)})
                            : graph.add_tuple({graph.add_string(device.str())});
  return graph.add_object({.callable = graph.add_global("torch", "device"), .args = args});
}

std::string class_name(const Graph& graph, NodeId node) {
  const NodeId global = graph.is(node, Kind::object) ? graph.object(node).callable : node;
  if (!graph.is(global, Kind::global)) return "computed callable";
  return escaped(text("{}.{}", graph.global_module(global), graph.global_name(global)));
}

std::optional<GlobalName> global_named_by(const Graph& graph, NodeId node) {
  constexpr std::size_t kLongestMembers = 1024;
  std::string members;
  while (graph.is_call(node, "builtins", "getattr")) {
    const Object& call = graph.object(node);
    const std::span<const NodeId> args = graph.items(call.args);
    if (call.call != Object::Call::reduce || args.size() != 2 || !graph.is(args[1], Kind::string) ||
        members.size() + graph.bytes(args[1]).size() >= kLongestMembers)
      return std::nullopt;
    members = text(".{}{}", graph.bytes(args[1]), members);
    node = args[0];
  }
  if (!graph.is(node, Kind::global)) return std::nullopt;
  return GlobalName{std::string(graph.global_module(node)), text("{}{}", graph.global_name(node), members)};
}

ItemKind item_kind(const Graph& graph, NodeId node) {
  switch (graph.kind(node)) {
    case Kind::none: return ItemKind::none;
    case Kind::boolean: return ItemKind::boolean;
    case Kind::integer:
    case Kind::big_integer: return ItemKind::integer;
    case Kind::real: return ItemKind::real;
    case Kind::string:
    case Kind::old_string: return ItemKind::string;
    case Kind::bytes:
    case Kind::file:
    case Kind::bytearray: return ItemKind::bytes;
    case Kind::tuple:
    case Kind::list:
    case Kind::set:
    case Kind::frozenset: return ItemKind::list;
    case Kind::dict: return ItemKind::dict;
    case Kind::storage:
    case Kind::tensor: return ItemKind::tensor;
    default: break;
  }
  if (graph.is_call(node, "collections", "OrderedDict")) return ItemKind::dict;
  return as_device(graph, node) ? ItemKind::device : ItemKind::object;
}

std::string type_name(const Graph& graph, NodeId node) {
  switch (graph.kind(node)) {
    case Kind::none: return "None";
    case Kind::boolean: return "bool";
    case Kind::integer:
    case Kind::big_integer: return "int";
    case Kind::real: return "float";
    case Kind::string:
    case Kind::old_string: return "str";
    case Kind::bytes:
    case Kind::extent: return "bytes";
    case Kind::bytearray: return "bytearray";
    case Kind::file: return graph.file(node).is_bytearray ? "bytearray" : "bytes";
    case Kind::tuple: return "tuple";
    case Kind::list: return "list";
    case Kind::set: return "set";
    case Kind::frozenset: return "frozenset";
    case Kind::dict: return "dict";
    case Kind::global:
    case Kind::object: return class_name(graph, node);
    case Kind::persistent: return "persistent id";
    case Kind::storage: return "storage";
    case Kind::tensor: {
      const TensorKind kind = graph.tensor(node).kind;
      return kind == TensorKind::dense ? "tensor" : text("{} tensor", to_string(kind));
    }
  }
  return {};
}

bool is_bytes(const Graph& graph, NodeId node) {
  return graph.is(node, Kind::bytes) || graph.is(node, Kind::bytearray) || graph.is(node, Kind::file);
}

SourcePtr bytes_source(const Document& document, NodeId node) {
  const Graph& graph = document.graph;
  if (graph.is(node, Kind::file)) return document.nested[graph.file(node).index].bytes;
  return memory_source(document.name, std::as_bytes(std::span(graph.bytes(node))), nullptr);
}

std::vector<NodeId> reachable_nodes(const Document& document, Reach reach) {
  std::vector<NodeId> found;
  std::vector<bool> seen(document.graph.size());
  std::vector<NodeId> pending{document.root};
  for (const RootSection& section : document.sections) pending.insert(pending.begin(), section.node);
  while (!pending.empty()) {
    const NodeId node = pending.back();
    pending.pop_back();
    if (seen[node]) continue;
    seen[node] = true;
    found.push_back(node);
    if (reach == Reach::own_file && document.graph.is(node, Kind::file)) continue;
    const auto before = static_cast<std::ptrdiff_t>(pending.size());
    document.graph.references(node, pending);
    std::reverse(pending.begin() + before, pending.end());
  }
  return found;
}

std::vector<StorageId> used_storages(const Document& document, Reach reach) {
  std::vector<StorageId> used;
  std::vector<bool> seen(document.storages.size());
  for (const NodeId node : reachable_nodes(document, reach)) {
    const StorageId id = own_storage(document.graph, node);
    if (id == kNoStorage || seen[id]) continue;
    seen[id] = true;
    used.push_back(id);
  }
  return used;
}

std::vector<Blob> blobs_of(const Document& document, std::span<const StorageId> storages) {
  std::vector<Blob> blobs;
  blobs.reserve(storages.size());
  for (const StorageId id : storages) blobs.push_back(document.storages.at(id).blob);
  return blobs;
}

}  // namespace ferry::detail
