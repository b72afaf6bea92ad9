#include "formats/torch/view_writer.h"

#include "base/dtype_table.h"
#include "base/text.h"
#include "formats/torch/host_copies.h"
#include "graph/values.h"

namespace ferry::detail {

ViewWriter::ViewWriter(const Document& document, PickleStyle style)
    : TensorWriter(document, style), uses_(document.storages.size()) {
  for (const NodeId node : reachable_nodes(document, Reach::own_file)) {
    if (graph().is(node, Kind::storage))
      note_use(graph().storage(node).id, graph().storage(node).dtype, false);
    if (!graph().is(node, Kind::tensor) || graph().tensor(node).storage == kNoStorage) continue;
    const Tensor& tensor = graph().tensor(node);
    const bool classic = !facts(tensor.dtype).storage_class.empty();
    note_use(tensor.storage, classic ? std::optional(tensor.dtype) : std::nullopt,
             tensor.kind == TensorKind::dense);
  }
}

void ViewWriter::note_use(StorageId id, std::optional<DType> dtype, bool dense) {
  Use& use = uses_[id];
  if (use.key < 0) {
    use = {.key = std::ssize(storages_), .dtype = dtype};
    storages_.push_back(id);
  }
  use.only_dense = use.only_dense && dense;
  use.mixed = use.mixed || use.dtype.value_or(DType::uint8) != dtype.value_or(DType::uint8) ||
              document().storages[id].blob.size() % item_size(dtype.value_or(DType::uint8)) != 0;
}

bool ViewWriter::is_host_copy(StorageId id) const {
  return uses_[id].only_dense && needs_host_copy(document().storages[id]);
}

std::string_view ViewWriter::tag_of(StorageId id) const {
  return is_host_copy(id) ? std::string_view("cpu") : document().storages[id].device.str();
}

void ViewWriter::emit_dense(Part part, NodeId node) {
  const Tensor& tensor = graph().tensor(node);
  if (!is_host_copy(tensor.storage)) return emit_view(part, tensor, data_requires_grad(tensor));
  if (part == Part::function) return global("torch._utils", "_rebuild_device_tensor_from_cpu_tensor");
  op(Op::mark);
  emit_view(Part::function, tensor, false);
  emit_view(Part::arguments, tensor, false);
  op(Op::reduce);
  emit_dtype(tensor.dtype);
  literal(document().storages[tensor.storage].device.str());
  boolean(data_requires_grad(tensor));
  op(Op::tuple);
}

void ViewWriter::emit_view(Part part, const Tensor& tensor, bool requires_grad) {
  // PyTorch keeps the first storage class that it sees for a key, so a storage that is viewed with several
  // dtypes must be written as untyped.
  const bool untyped = uses_[tensor.storage].mixed || facts(tensor.dtype).storage_class.empty();
  if (part == Part::function)
    return global("torch._utils", untyped ? "_rebuild_tensor_v3" : "_rebuild_tensor_v2");
  op(Op::mark);
  emit_storage({tensor.storage, untyped ? std::nullopt : std::optional(tensor.dtype)});
  integer(tensor.offset);
  integers(tensor.shape);
  integers(tensor.strides);
  boolean(requires_grad);
  emit_hooks(tensor.parameter ? kNoNode : tensor.hooks);
  if (untyped) emit_dtype(tensor.dtype);
  emit_lazy_bits(tensor);
  op(Op::tuple);
}

void warn_of_lost_metadata(const Document& document, OutputPlan& plan) {
  std::vector<std::string> keys;
  for (const auto& [key, value] : document.metadata) {
    if (key != "format") keys.push_back(escaped(key));
  }
  if (keys.empty()) return;
  plan.warnings.push_back(
      text("A torch file has no place for the safetensors metadata of {} ({}). Name the output "
           "*.safetensors to keep it.",
           document.name, listed(keys)));
}

}  // namespace ferry::detail
