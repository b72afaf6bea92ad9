#include "capture.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <algorithm>
#include <unordered_set>

#include "base/fail.h"
#include "bridge.h"
#include "codec/pickle_text.h"
#include "device_copier.h"
#include "graph/outline.h"
#include "graph/values.h"
#include "value_items.h"

namespace ferry::detail {
namespace {

class Capturer {
 public:
  explicit Capturer(std::string subject) { result_.document.name = std::move(subject); }

  Captured run(const c10::IValue& root) {
    result_.document.root = add(root);
    while (!unfilled_.empty()) {
      const auto [node, value] = unfilled_.back();
      unfilled_.pop_back();
      std::vector<NodeId> items;
      for (const ValueItem& item : items_of(value)) {
        if (value.isGenericDict()) items.push_back(add(item.key));
        items.push_back(add(item.value));
      }
      graph().replace(node, graph().add_container(graph().kind(node), items));
    }
    return std::move(result_);
  }

 private:
  Graph& graph() { return result_.document.graph; }

  NodeId add(const c10::IValue& value) {
    if (value.isNone() || (value.isTensor() && !value.toTensor().defined())) return Graph::kNone;
    if (value.isBool()) return value.toBool() ? Graph::kTrue : Graph::kFalse;
    if (value.isInt()) return graph().add_integer(value.toInt());
    if (value.isDouble()) return graph().add_real(value.toDouble());
    if (value.isDevice()) return add_device(graph(), from_torch(value.toDevice()));
    if (value.isString())
      return graph().add_bytes(is_pickle_utf8(value.toStringRef()) ? Kind::string : Kind::bytes,
                               value.toStringRef());
    if (!value.isTensor() && !value.isGenericDict() && !value.isList() && !value.isTuple())
      return mark_unsaveable(graph().add_integer(0), value.tagKind());
    const auto [known, added] = nodes_.try_emplace(value.internalToPointer(), kNoNode);
    if (!added) return known->second;
    if (value.isTensor()) return known->second = add_tensor(value.toTensor());
    const NodeId node = graph().add_container(value.isList()    ? Kind::list
                                              : value.isTuple() ? Kind::tuple
                                                                : Kind::dict);
    unfilled_.emplace_back(node, value);
    return known->second = node;
  }

  NodeId mark_unsaveable(NodeId node, std::string what) {
    result_.unsaveable.emplace(node, std::move(what));
    return node;
  }

  NodeId add_tensor(const at::Tensor& tensor) {
    const bool dense = is_dense(tensor);
    const std::optional<DType> dtype = known_dtype(tensor.scalar_type());
    if (!dtype) return mark_unsaveable(graph().add_integer(0), c10::str("tensor of ", tensor.scalar_type()));
    Tensor described{.kind = !dense             ? TensorKind::sparse
                             : tensor.is_meta() ? TensorKind::meta
                                                : TensorKind::dense,
                     .dtype = *dtype,
                     .requires_grad = tensor.requires_grad(),
                     .conjugate = tensor.is_conj(),
                     .negative = tensor.is_neg(),
                     .shape = tensor.is_nested() ? Dims() : graph().keep(tensor.sizes().vec())};
    if (dense) described.strides = graph().keep(tensor.strides().vec());
    if (described.kind == TensorKind::dense) {
      described.offset = tensor.storage_offset();
      described.storage = add_storage(tensor.storage());
    }
    const NodeId node = graph().add_tensor(described);
    result_.tensors.emplace(node, tensor);
    return dense ? node : mark_unsaveable(node, "tensor that is not dense");
  }

  StorageId add_storage(const c10::Storage& storage) {
    const auto [known, added] = storages_.try_emplace(storage.unsafeGetStorageImpl(), kNoStorage);
    if (!added) return known->second;
    Storage described;
    described.blob = storage.device().is_cpu() ? host_blob(storage) : device_blob(storage);
    described.device = from_torch(storage.device());
    return known->second = result_.document.add_storage(std::move(described));
  }

  static Blob host_blob(const c10::Storage& storage) {
    return whole_blob(
        memory_source({}, {static_cast<const std::byte*>(storage.data()), storage.nbytes()}, nullptr));
  }

  Blob device_blob(const c10::Storage& storage) {
    auto& [source, copier] = devices_[storage.device()];
    if (!source) {
      auto owned = std::make_unique<TorchCopier>(storage.device());
      copier = owned.get();
      source = std::make_shared<DeviceSource>(result_.document.name, std::move(owned));
    }
    copier->add_storage(storage);
    return {
        .source = source, .offset = source->add_storage(storage.nbytes()), .stored_size = storage.nbytes()};
  }

  Captured result_;
  std::unordered_map<const void*, NodeId> nodes_;
  std::unordered_map<const void*, StorageId> storages_;
  std::vector<std::pair<NodeId, c10::IValue>> unfilled_;
  std::unordered_map<c10::Device, std::pair<std::shared_ptr<DeviceSource>, TorchCopier*>> devices_;
};

[[noreturn]] void fail_unsaveable(const Document& document, NodeId node, const std::string& what) {
  const Outline outline(document);
  EntryId id = 0;
  while (id < outline.size() && outline[id].node != node) ++id;
  // The outline has a path for everything but the plain keys of dicts.
  const std::string path = id < outline.size() ? outline.path(id) : "a key of a dict";
  fail(ErrorKind::unsupported, c10::str(path, " is a ", what, ", which cannot be saved from C++."),
       "Save dense tensors, numbers, strings, lists and dicts, or leave it out with .drop.");
}

}  // namespace

Captured capture(const Value& value, std::string subject) {
  return Capturer(std::move(subject)).run(value.ivalue());
}

void prepare_to_read(const Captured& captured) {
  std::unordered_set<c10::Device> devices;
  for (const NodeId node : reachable_nodes(captured.document)) {
    if (const auto found = captured.unsaveable.find(node); found != captured.unsaveable.end())
      fail_unsaveable(captured.document, node, found->second);
    if (const auto found = captured.tensors.find(node); found != captured.tensors.end())
      devices.insert(found->second.device());
  }
  for (const c10::Device device : devices) {
    if (device.is_cpu() || device.is_meta()) continue;
    const auto* backend = c10::impl::getDeviceGuardImpl(device.type());
    backend->synchronizeStream(backend->getStream(device));
  }
}

}  // namespace ferry::detail
