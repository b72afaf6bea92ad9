#include "formats/torch/tensor_writer.h"

#include "formats/nested/nested_output.h"

namespace ferry::detail {

void TensorWriter::emit(NodeId node) {
  if (graph().is(node, Kind::storage)) {
    emit_storage(graph().storage(node));
  } else if (!graph().is(node, Kind::tensor)) {
    return PickleWriter::emit(node);
  } else if (graph().tensor(node).parameter) {
    emit_parameter(node);
  } else if (graph().tensor(node).subclass != kNoNode) {
    emit_subclass(node);
  } else {
    emit_plain_tensor(node);
  }
  created(node);
}

Layout TensorWriter::layout_of(NodeId node) { return embed(plan_bytes(document_, node)); }

Layout TensorWriter::embed(OutputPlan bytes) {
  embedded_.blob_storages.insert(embedded_.blob_storages.end(), bytes.blob_storages.begin(),
                                 bytes.blob_storages.end());
  embedded_.read_in_part.insert(embedded_.read_in_part.end(), bytes.read_in_part.begin(),
                                bytes.read_in_part.end());
  return std::move(bytes.layout);
}

void TensorWriter::emit_plain_tensor(NodeId node) {
  emit_call(Part::function, node);
  emit_call(Part::arguments, node);
  op(Op::reduce);
}

void TensorWriter::emit_lazy_bits(const Tensor& tensor) {
  if (tensor.backend_metadata != kNoNode) return value(tensor.backend_metadata);
  if (tensor.conjugate || tensor.negative) op(Op::empty_dict);
  for (const auto& [name, is_set] : {std::pair{"conj", tensor.conjugate}, {"neg", tensor.negative}}) {
    if (!is_set) continue;
    literal(name);
    boolean(true);
    op(Op::setitem);
  }
}

void TensorWriter::emit_subclass_rebuilder(NodeId node) {
  const Tensor& tensor = graph().tensor(node);
  if (tensor.parameter) {
    global("torch._utils", tensor.state == kNoNode ? "_rebuild_parameter" : "_rebuild_parameter_with_state");
  } else {
    global("torch._tensor", tensor.old_subclass_form ? "_rebuild_from_type" : "_rebuild_from_type_v2");
  }
}

void TensorWriter::emit_hooks(NodeId hooks) {
  if (hooks != kNoNode) return value(hooks);
  global("collections", "OrderedDict");
  op(Op::empty_tuple);
  op(Op::reduce);
}

void TensorWriter::emit_call(Part part, NodeId node) {
  const Tensor& tensor = graph().tensor(node);
  const bool function = part == Part::function;
  switch (tensor.kind) {
    case TensorKind::dense: return emit_dense(part, node);
    case TensorKind::quantized:
      return function ? global("torch._utils", "_rebuild_qtensor") : emit_quantized_arguments(tensor);
    case TensorKind::meta:
      return function ? global("torch._utils", "_rebuild_meta_tensor_no_storage")
                      : emit_meta_arguments(tensor);
    default: return function ? emit_rebuild(tensor) : value(tensor.parts);
  }
}

void TensorWriter::emit_quantized_arguments(const Tensor& tensor) {
  op(Op::mark);
  emit_storage({tensor.storage, tensor.dtype});
  integer(tensor.offset);
  integers(tensor.shape);
  integers(tensor.strides);
  value(tensor.parts);
  boolean(data_requires_grad(tensor));
  emit_hooks(tensor.parameter ? kNoNode : tensor.hooks);
  op(Op::tuple);
}

void TensorWriter::emit_meta_arguments(const Tensor& tensor) {
  op(Op::mark);
  emit_dtype(tensor.dtype);
  integers(tensor.shape);
  integers(tensor.strides);
  boolean(data_requires_grad(tensor));
  op(Op::tuple);
}

void TensorWriter::emit_parameter(NodeId node) {
  const Tensor& tensor = graph().tensor(node);
  emit_subclass_rebuilder(node);
  op(Op::mark);
  emit_plain_tensor(node);
  boolean(tensor.requires_grad);
  emit_hooks(tensor.hooks);
  if (tensor.state != kNoNode) value(tensor.state);
  op(Op::tuple);
  op(Op::reduce);
}

void TensorWriter::emit_subclass(NodeId node) {
  const Tensor& tensor = graph().tensor(node);
  emit_subclass_rebuilder(node);
  op(Op::mark);
  emit_call(Part::function, node);
  value(tensor.subclass);
  emit_call(Part::arguments, node);
  value(tensor.state);
  op(Op::tuple);
  op(Op::reduce);
}

}  // namespace ferry::detail
