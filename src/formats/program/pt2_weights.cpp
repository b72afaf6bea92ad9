#include "formats/program/pt2_weights.h"

#include <algorithm>
#include <array>

#include "base/dtype_table.h"
#include "base/fail.h"
#include "codec/pickle_builtins.h"
#include "formats/torch/lift_tensors.h"
#include "formats/torch/zip_input.h"
#include "io/filters.h"

namespace ferry::detail {
namespace {

/// These are the numbers that the export schema gives to dtypes.
constexpr auto kExportedDTypes = std::to_array<std::pair<std::int64_t, DType>>({{1, DType::uint8},
                                                                                {2, DType::int8},
                                                                                {3, DType::int16},
                                                                                {4, DType::int32},
                                                                                {5, DType::int64},
                                                                                {6, DType::float16},
                                                                                {7, DType::float32},
                                                                                {8, DType::float64},
                                                                                {9, DType::complex32},
                                                                                {10, DType::complex64},
                                                                                {11, DType::complex128},
                                                                                {12, DType::boolean},
                                                                                {13, DType::bfloat16},
                                                                                {28, DType::uint16},
                                                                                {29, DType::float8_e4m3fn},
                                                                                {30, DType::float8_e5m2},
                                                                                {31, DType::float8_e4m3fnuz},
                                                                                {32, DType::float8_e5m2fnuz},
                                                                                {33, DType::float8_e8m0fnu},
                                                                                {34, DType::uint32},
                                                                                {35, DType::uint64}});

DType exported_dtype(std::int64_t number, std::string_view file) {
  const auto* found = std::ranges::find(kExportedDTypes, number, &std::pair<std::int64_t, DType>::first);
  if (found != kExportedDTypes.end()) return found->second;
  fail(ErrorKind::format, text("{} holds a tensor of the unknown dtype {}.", file, number),
       "If a newer PyTorch wrote it, update tensorferry.");
}

/// Returns the record's bytes as a source of their own.
SourcePtr source_of(const ProgramRecord& record) {
  Blob blob = record.blob;
  locate({&blob, 1});
  return slice_source(blob.source, blob.offset, blob.stored_size);
}

}  // namespace

NodeId Pt2Weights::read_saved(ProgramRecord& record) {
  const auto [known, is_new] = saved_.try_emplace(&record, Graph::kNone);
  if (record.blob.size() == 0) record.content = ProgramRecord::Content::values;
  if (!is_new || record.blob.size() < 4 || record.content != ProgramRecord::Content::other)
    return known->second;
  const SourcePtr source = source_of(record);
  if (!looks_like_zip(read_string(*source, 0, 4))) return Graph::kNone;
  const ZipReader zip(source);
  const auto pickle = std::ranges::find_if(
      zip.entries(), [](const ZipEntry& entry) { return entry.name.ends_with("/data.pkl"); });
  if (pickle == zip.entries().end())
    fail_damaged(document_.name, text("its record {} has no data.pkl", escaped(record.name)));
  RecordSet inner(zip, pickle->name.substr(0, pickle->name.rfind('/') + 1), document_);
  known->second = inner.read_objects(*inner.find("data.pkl"), "data");
  record.inner = inner.finish(record.name + '/');
  record.content = ProgramRecord::Content::values;
  return known->second;
}

void Pt2Weights::malformed(const ProgramRecord& config, std::string_view key) const {
  fail_damaged(document_.name, text("its record {} describes {} in a malformed way", escaped(config.name),
                                    escaped(key.substr(0, 256))));
}

ProgramRecord& Pt2Weights::record_named(const std::string& name, std::string_view key) {
  if (ProgramRecord* record = builder_.records().find(name)) return *record;
  fail_damaged(document_.name, text("the data of {} is missing (no record {})", escaped(key.substr(0, 256)),
                                    escaped(name.substr(0, 256))));
}

/// Copies an integer, or a list of them as a tuple. Anything else becomes None, which lifting refuses.
NodeId Pt2Weights::add_numbers(const ExportJson& json, NodeId numbers) {
  const auto integer = [&](NodeId node) {
    if (const NodeId inner = json.find(node, "as_int", Kind::integer); inner != kNoNode) node = inner;
    return json.graph().is(node, Kind::integer) ? graph_.add_integer(json.graph().integer(node))
                                                : Graph::kNone;
  };
  if (!json.graph().is(numbers, Kind::list)) return integer(numbers);
  std::vector<NodeId> items;
  for (const NodeId item : json.graph().items(numbers)) items.push_back(integer(item));
  return graph_.add_container(Kind::tuple, items);
}

/// A tensor is added as the call that torch.save would write, so that lifting checks it like any other.
NodeId Pt2Weights::add_call(std::string_view function, std::initializer_list<NodeId> args) {
  return graph_.add_object(
      {.callable = graph_.add_global("torch._utils", function), .args = graph_.add_tuple(args)});
}

NodeId Pt2Weights::add_view(StorageId storage, DType dtype, NodeId offset, NodeId shape, NodeId strides) {
  return add_call("_rebuild_tensor_v3", {graph_.add_storage({storage}), offset, shape, strides, Graph::kFalse,
                                         Graph::kNone, graph_.add_global("torch", to_string(dtype))});
}

NodeId Pt2Weights::add_raw(const ExportJson& json, NodeId payload, ProgramRecord& data, ProgramRecord& config,
                           std::string_view key) {
  const NodeId meta = json.find(payload, "tensor_meta", Kind::dict);
  const NodeId number = json.find(meta, "dtype", Kind::integer);
  const Patch* device = json.device(json.find(meta, "device", Kind::dict));
  if (number == kNoNode || device == nullptr || data.content == ProgramRecord::Content::graph)
    malformed(config, key);
  const DType dtype = exported_dtype(json.graph().integer(number), document_.name);
  const NodeId shape = add_numbers(json, json.find(meta, "sizes", Kind::list));
  const NodeId strides = add_numbers(json, json.find(meta, "strides", Kind::list));
  Patch& patch = config.patches.emplace_back(*device);
  const auto is_zero = [&](NodeId size) {
    return graph_.is(size, Kind::integer) && graph_.integer(size) == 0;
  };
  NodeId tensor = kNoNode;
  if (data.blob.size() == 0 && graph_.is(shape, Kind::tuple) &&
      std::ranges::none_of(graph_.items(shape), is_zero)) {
    // The program was exported with fake weights, which have a device but no values.
    patch.node = builder_.add_code_device(text("fake_weights/{}", key.substr(0, 256)), patch.saved);
    data.content = ProgramRecord::Content::values;
    tensor = add_call("_rebuild_meta_tensor_no_storage",
                      {graph_.add_global("torch", to_string(dtype)), shape, strides, Graph::kFalse});
  } else {
    if (data.storage == kNoStorage) {
      Storage storage{.blob = data.blob, .device = patch.saved};
      const std::size_t word = facts(dtype).word_size();
      if (data.blob.size() % item_size(dtype) != 0) malformed(config, key);
      if (builder_.records().archive().is_big_endian() && word > 1)
        storage.blob.filter = byte_swap_filter(word);
      data.storage = document_.add_storage(std::move(storage));
    }
    patch.storage = data.storage;
    patch.saved = document_.storages[data.storage].device;
    tensor = add_view(data.storage, dtype, add_numbers(json, json.find(meta, "storage_offset", Kind::dict)),
                      shape, strides);
  }
  if (json.find(payload, "is_param", Kind::boolean) != Graph::kTrue) return tensor;
  return add_call("_rebuild_parameter",
                  {tensor, json.find(meta, "requires_grad", Kind::boolean) == Graph::kTrue ? Graph::kTrue
                                                                                           : Graph::kFalse});
}

NodeId Pt2Weights::finish_dict(NodeId first, std::span<const NodeId> pairs) {
  lift_tensors(document_, first);
  const NodeId dict = graph_.add_container(Kind::dict, pairs);
  merge_repeated_keys(graph_, dict);
  return dict;
}

NodeId Pt2Weights::read_listed(ProgramRecord& config) {
  const ExportJson json(builder_.read_code(config), document_.name, config.name);
  const NodeId listing = json.find(json.root(), "config", Kind::dict);
  if (listing == kNoNode || config.content != ProgramRecord::Content::other) malformed(config, "its tensors");
  config.content = ProgramRecord::Content::values;
  const std::string folder = config.name.substr(0, config.name.rfind('/') + 1);
  const auto first = static_cast<NodeId>(graph_.size());
  const std::span<const NodeId> payloads = json.graph().items(listing);
  std::vector<NodeId> pairs;
  for (std::size_t i = 0; i < payloads.size(); i += 2) {
    const std::string_view key = json.graph().bytes(payloads[i]);
    const NodeId payload = payloads[i + 1];
    ProgramRecord& data = record_named(folder + std::string(json.string(payload, "path_name")), key);
    const bool pickled = json.find(payload, "use_pickle", Kind::boolean) == Graph::kTrue;
    const NodeId value = pickled ? read_saved(data) : add_raw(json, payload, data, config, key);
    pairs.insert(pairs.end(), {graph_.add_string(key), value});
    const Patch* device =
        json.device(json.find(json.find(payload, "tensor_meta", Kind::dict), "device", Kind::dict));
    if (!pickled || device == nullptr) continue;
    Patch& patch = config.patches.emplace_back(*device);
    const bool has_device = graph_.is(value, Kind::tensor) && graph_.tensor(value).kind != TensorKind::meta;
    patch.node =
        has_device ? value : builder_.add_code_device(text("weights/{}", key.substr(0, 256)), patch.saved);
    patch.saved = current_device(document_, patch);
  }
  return finish_dict(first, pairs);
}

/// Each weight is [record, shape, strides, offset], a view of the tensor that is saved in that record.
NodeId Pt2Weights::read_compiled(ProgramRecord& config) {
  const ExportJson json(builder_.read_code(config), document_.name, config.name);
  config.content = ProgramRecord::Content::values;
  const auto first = static_cast<NodeId>(graph_.size());
  const std::span<const NodeId> weights = json.graph().items(json.root());
  std::vector<NodeId> pairs;
  for (std::size_t i = 0; i < weights.size(); i += 2) {
    const std::string_view key = json.graph().bytes(weights[i]);
    if (!json.graph().is(weights[i + 1], Kind::list)) malformed(config, key);
    const std::span<const NodeId> fields = json.graph().items(weights[i + 1]);
    if (fields.size() != 4 || !json.graph().is(fields[0], Kind::string)) malformed(config, key);
    const NodeId whole =
        read_saved(record_named(text("data/weights/{}", json.graph().bytes(fields[0])), key));
    if (!graph_.is(whole, Kind::tensor) || graph_.tensor(whole).kind != TensorKind::dense)
      malformed(config, key);
    const Tensor& tensor = graph_.tensor(whole);
    const NodeId view = add_view(tensor.storage, tensor.dtype, add_numbers(json, fields[3]),
                                 add_numbers(json, fields[1]), add_numbers(json, fields[2]));
    pairs.insert(pairs.end(), {graph_.add_string(key), view});
  }
  return finish_dict(first, pairs);
}

}  // namespace ferry::detail
