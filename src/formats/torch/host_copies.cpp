#include "formats/torch/host_copies.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/dtype_table.h"
#include "base/fail.h"
#include "graph/values.h"
#include "io/filters.h"

namespace ferry::detail {
namespace {

constexpr auto kNumpyTypes = std::to_array<std::pair<std::string_view, DType>>({
    {"f8", DType::float64},
    {"f4", DType::float32},
    {"f2", DType::float16},
    {"c16", DType::complex128},
    {"c8", DType::complex64},
    {"i8", DType::int64},
    {"i4", DType::int32},
    {"i2", DType::int16},
    {"i1", DType::int8},
    {"u8", DType::uint64},
    {"u4", DType::uint32},
    {"u2", DType::uint16},
    {"u1", DType::uint8},
    {"b1", DType::boolean},
});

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

/// `type` is the call numpy.dtype(code, ...), whose state is (version, byte order, ...).
DType numpy_dtype(const Arguments& args, NodeId type, Blob& blob) {
  const Graph& graph = args.graph();
  if (!graph.is_call(type, "numpy", "dtype")) args.malformed();
  const Arguments call(args.document(), "numpy.dtype", graph.object(type).args);
  const Arguments state(args.document(), "numpy.dtype", graph.object(type).state);
  const std::string_view code = graph.bytes(call.node(0, Kind::string));
  const auto* known = std::ranges::find(kNumpyTypes, code, &decltype(kNumpyTypes)::value_type::first);
  if (known == kNumpyTypes.end()) call.malformed();
  const std::size_t word = facts(known->second).word_size();
  if (graph.is_string(state.node(1), ">") && word > 1) blob.filter = byte_swap_filter(word);
  return known->second;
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
  const Object& array = graph.object(args.node(0, Kind::object));
  // Protocol 5 calls _frombuffer(data, dtype, shape, order). The others set (version, shape, dtype, fortran,
  // data).
  const bool from_buffer = array.state == kNoNode;
  const Arguments fields(args.document(), "numpy.ndarray", from_buffer ? array.args : array.state);
  const NodeId data = fields.node(from_buffer ? 0 : 4);
  if (!graph.is(data, Kind::bytes) && !graph.is(data, Kind::bytearray)) fields.malformed();

  Blob blob{.source = memory_source(args.document().name, std::string(graph.bytes(data))),
            .stored_size = graph.bytes(data).size()};
  Tensor copy{.dtype = numpy_dtype(args, fields.node(from_buffer ? 1 : 2), blob),
              .shape = fields.dims(from_buffer ? 2 : 1)};
  if (!is_countable(copy.shape, copy.dtype) ||
      element_count(copy.shape) * item_size(copy.dtype) != blob.stored_size) {
    fields.malformed();
  }
  const bool fortran = from_buffer ? graph.is_string(fields.node(3), "F") : fields.flag(3);
  std::vector<std::int64_t> sizes(copy.shape.begin(), copy.shape.end());
  if (fortran) std::ranges::reverse(sizes);
  std::vector<std::int64_t> strides = contiguous_strides(sizes);
  if (fortran) std::ranges::reverse(strides);
  copy.strides = graph.keep(strides);
  return move_to_device(args, copy, std::move(blob));
}

bool needs_host_copy(const Storage& storage) {
  const std::string_view type = storage.device.type();
  return storage.saved_as_host_copy || type == "xla" || type == "maia";
}

}  // namespace ferry::detail
