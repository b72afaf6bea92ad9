// Binds the sanitized pickle of a document, and the reading of the storages that it needs.
#include <algorithm>
#include <map>

#include "dlpack.h"
#include "graph/values.h"
#include "io/transfer/locate.h"
#include "large_bytes.h"
#include "load/allowlist.h"
#include "load/sanitized_pickle.h"
#include "ops/verify.h"
#include "records.h"
#include "staged_storages.h"

namespace ferry::python {
namespace {

using Ids = std::vector<StorageId>;

struct Loader {
  Document* document;
  SanitizedPickle sanitized;
  Ids storages;
};

Loader make_loader(PythonDocument& wrapper, std::string_view unknown, const std::vector<std::string>& trusted,
                   bool whole_tensors) {
  using Unknown = SanitizeOptions::Unknown;
  const SanitizeOptions options{unknown == "import"        ? Unknown::import
                                : unknown == "placeholder" ? Unknown::placeholder
                                                           : Unknown::error,
                                {trusted.begin(), trusted.end()},
                                whole_tensors};
  return {&wrapper.document, sanitize_pickle(wrapper.document, options),
          used_storages(wrapper.document, Reach::own_file)};
}

std::map<Device, Ids> by_device(const Loader& loader) {
  std::map<Device, Ids> groups;
  for (const StorageId id : loader.storages)
    groups[loading_device(loader.document->storages[id])].push_back(id);
  return groups;
}

std::vector<std::string> storage_devices(const Loader& loader) {
  std::set<std::string> tags;
  for (const StorageId id : loader.storages) tags.insert(loader.document->storages[id].device.str());
  return {tags.begin(), tags.end()};
}

std::vector<std::uint64_t> sizes(const Loader& loader, const Ids& ids) {
  std::vector<std::uint64_t> bytes;
  for (const StorageId id : ids) bytes.push_back(loader.document->storages.at(id).blob.size());
  return bytes;
}

/// Returns the module and name of each class or function that gets a placeholder, in the pickle's order.
std::vector<std::pair<nb::str, nb::str>> placeholder_globals(const Loader& loader) {
  const Graph& graph = loader.document->graph;
  std::vector<std::pair<nb::str, nb::str>> names;
  std::set<NodeId> seen;
  for (const NodeId node : loader.sanitized.placeholders) {
    if (!seen.insert(node).second) continue;
    if (const std::optional<GlobalName> named = global_named_by(graph, node))
      names.emplace_back(to_str(named->module), to_str(named->name));
  }
  return names;
}

/// Returns where the data of those storages starts that lie in a torch zip file just as they are loaded.
std::map<StorageId, std::uint64_t> file_offsets(const Loader& loader, Ids ids) {
  const Document& document = *loader.document;
  if (document.format != Format::torch_zip || document.origin.archive ||
      document.origin.compression != Compression::none)
    return {};
  std::erase_if(ids, [&](StorageId id) { return document.storages.at(id).blob.framing == nullptr; });
  const Locations found = find_data(blobs_of(document, ids), check_signals);
  for (const BlobDamage& damage : found.damage)
    fail_damaged_storage(document, ids[damage.blob], damage.cause);
  std::map<StorageId, std::uint64_t> offsets;
  for (std::size_t i = 0; i < ids.size(); ++i) offsets[ids[i]] = found.offsets[i];
  return offsets;
}

/// Puts a CPU tensor or untyped storage, whichever the sanitized pickle expects, into `slots[id]`.
void read_host(const Loader& loader, const Ids& ids, const nb::typed<nb::list, nb::any>& slots,
               const TensorMaker& maker, bool verify, Mapping mapping) {
  const Document& document = *loader.document;
  const auto host = without_gil([&] {
    return std::make_unique<HostStorages>(document, ids, HostOptions{verify, mapping, check_signals});
  });
  for (std::size_t i = 0; i < ids.size(); ++i) {
    if (const NodeId node = loader.sanitized.whole_tensors.at(ids[i]); node != kNoNode) {
      const Tensor& tensor = document.graph.tensor(node);
      slots[ids[i]] = maker.make(host->take(i), tensor.dtype, tensor.shape, tensor.strides);
      continue;
    }
    const auto size = static_cast<std::int64_t>(document.storages[ids[i]].blob.size());
    const std::int64_t stride = 1;
    slots[ids[i]] =
        maker.make(host->take(i), DType::uint8, {&size, 1}, {&stride, 1}).attr("untyped_storage")();
  }
}

/// Empties the document, so that its graph and the live objects are not in memory together. The bytes of an
/// opened file may lie in the graph, which then has to stay.
void free_document(const Loader& loader) {
  Document& document = *loader.document;
  if (std::ranges::any_of(document.nested, [](const NestedFile& file) { return file.opened != nullptr; }))
    return;
  document.root = Graph::kNone;
  document.graph = Graph();
  std::exchange(document.storages, {});
  std::exchange(document.nested, {});
}

nb::bytes take_pickle(Loader& loader) {
  const std::string pickle = std::move(loader.sanitized.pickle);
  return nb::bytes(pickle.data(), pickle.size());
}

std::vector<LargeBytes> take_large_bytes(Loader& loader) {
  std::vector<LargeBytes> readers;
  for (SourcePtr& source : std::exchange(loader.sanitized.large_bytes, {}))
    readers.push_back({std::move(source)});
  return readers;
}

StagedStorages open_staged(const Loader& loader, const Ids& ids, bool verify) {
  return {loader.document, ids, StagedReader(blobs_of(*loader.document, ids), verify)};
}

std::vector<std::vector<StagedReader::Slice>> fill(StagedStorages& staged, std::uintptr_t address,
                                                   std::size_t size) {
  const std::vector<StagedReader::Slice> slices =
      staged.blobs.fill({to_pointer(address), size}, check_signals);
  if (const std::optional<BlobDamage>& damage = staged.blobs.damage()) {
    fail_damaged_storage(*staged.document, staged.storages[damage->blob], damage->cause);
  }
  return group_transfers(slices);
}

}  // namespace

void bind_loading(nb::module_& module) {
  nb::class_<StagedReader::Slice>(module, "Slice")
      .def_ro("blob", &StagedReader::Slice::blob)
      .def_ro("offset", &StagedReader::Slice::offset)
      .def_ro("size", &StagedReader::Slice::size)
      .def_ro("at", &StagedReader::Slice::at);
  nb::enum_<Mapping>(module, "Mapping")
      .value("none", Mapping::none)
      .value("copy_on_write", Mapping::copy_on_write)
      .value("shared", Mapping::shared);
  nb::class_<TensorMaker>(module, "TensorMaker")
      .def(nb::init<nb::handle, nb::object>(), "exchange"_a.none(), "from_capsule"_a);
  nb::class_<StagedStorages>(module, "StagedStorages").def("fill", fill, "address"_a, "size"_a, Released());
  bind_large_bytes(module);
  nb::class_<Loader>(module, "Loader")
      .def_static("prepare", make_loader, "document"_a, "unknown"_a, "trusted"_a, "whole_tensors"_a,
                  nb::keep_alive<0, 1>(), Released())
      .def_prop_ro("slot_count", [](const Loader& loader) { return loader.document->storages.size(); })
      .def("take_pickle", take_pickle)
      .def("take_large_bytes", take_large_bytes)
      .def("free_document", free_document, Released())
      .def("devices", storage_devices)
      .def("placeholder_globals", placeholder_globals)
      .def("file_offsets", file_offsets, "ids"_a, Released())
      .def("by_device", by_device)
      .def("sizes", sizes, "ids"_a)
      .def("read_host", read_host, "ids"_a, "slots"_a, "maker"_a, "verify"_a, "mapping"_a)
      .def("staged", open_staged, "ids"_a, "verify"_a, nb::keep_alive<0, 1>(), Released());
}

}  // namespace ferry::python
