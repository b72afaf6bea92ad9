#include "formats/torch/host_copies.h"

#include <utility>

#include "base/dtype_table.h"
#include "base/fail.h"
#include "graph/numpy.h"
#include "graph/values.h"
#include "io/filters.h"

namespace ferry::detail {
namespace {

Device named_device(const Arguments& args) {
  const Graph& graph = args.graph();
  const std::optional<Device> value = as_device(graph, args.node(2));
  return value ? *value : Device::from_tag(graph.bytes(args.node(2, Kind::string)));
}

/// For a PrivateUse1 backend, PyTorch saves a CPU copy of a whole sparse tensor. This puts its indices and
/// values on the device, which is how a CUDA one is saved.
Tensor move_sparse_to_device(const Arguments& args, const Tensor& copy) {
  args.expect(4, 4);
  if (args.dtype(1) != copy.dtype) args.malformed();
  for (const NodeId part : inner_tensors(args.graph(), args.node(0))) {
    if (const StorageId storage = args.graph().tensor(part).storage; storage != kNoStorage)
      args.document().storages[storage].device = named_device(args);
  }
  return copy;
}

/// Gives `copy`, whose bytes are `blob`, the dtype and the device that the call names.
Tensor move_to_device(const Arguments& args, Tensor copy, Blob blob) {
  args.expect(4, 4);
  const DType dtype = args.dtype(1);
  if (dtype != copy.dtype) {  // numpy has no bfloat16, so PyTorch saves that as float32.
    if (!is_castable(dtype) || !is_castable(copy.dtype) || blob.size() % item_size(copy.dtype) != 0)
      args.malformed();
    blob.filter = chain(blob.filter, cast_filter(copy.dtype, dtype));
  }
  const Device device = named_device(args);
  copy.dtype = dtype;
  copy.requires_grad = args.flag(3);
  copy.storage = args.document().add_storage(
      {.blob = std::move(blob), .device = device, .saved_as_host_copy = device.is_accelerator()});
  return copy;
}

}  // namespace

Tensor tensor_from_cpu_copy(const Arguments& args) {
  const Tensor& copy = args.graph().tensor(args.node(0, Kind::tensor));
  if (copy.kind == TensorKind::sparse) return move_sparse_to_device(args, copy);
  if (copy.kind != TensorKind::dense) args.malformed();
  Document& document = args.document();
  Tensor moved = move_to_device(args, copy, document.storages[copy.storage].blob);
  // Views of one host copy stay views of one storage.
  Storage& original = document.storages[copy.storage];
  if (moved.dtype == copy.dtype &&
      (original.device.is_cpu() || original.device == document.storages.back().device)) {
    original = std::move(document.storages.back());
    document.storages.pop_back();
    moved.storage = copy.storage;
  }
  return moved;
}

Tensor tensor_from_numpy_copy(const Arguments& args) {
  Graph& graph = args.graph();
  const std::optional<NumpyValue> array = as_numpy_value(graph, args.node(0, Kind::object));
  if (!array || !array->type.dtype) args.malformed();
  // The copy may outlive the graph, as the part of a distributed checkpoint does.
  const SourcePtr data = graph.is(array->data, Kind::file)
                             ? bytes_source(args.document(), array->data)
                             : memory_source(args.document().name, std::string(graph.bytes(array->data)));
  if (data->size() != array->nbytes) args.malformed();
  const Tensor copy{
      .dtype = *array->type.dtype, .shape = graph.keep(array->shape), .strides = graph.keep(array->strides)};
  const std::size_t word = facts(copy.dtype).word_size();
  return move_to_device(args, copy,
                        {.source = data,
                         .stored_size = data->size(),
                         .filter = array->type.big_endian && word > 1 ? byte_swap_filter(word) : nullptr});
}

bool needs_host_copy(const Storage& storage) {
  const std::string_view type = storage.device.type();
  return storage.saved_as_host_copy || type == "xla" || type == "maia";
}

}  // namespace ferry::detail
