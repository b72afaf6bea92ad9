// The sanitized for a document's objects, and the storages that it needs.
#include <map>

#include "dlpack.h"
#include "graph/values.h"
#include "load/sanitized_pickle.h"
#include "ops/verify.h"
#include "staged_storages.h"

namespace ferry::python {
namespace {

using Ids = std::vector<StorageId>;

struct Loader {
  const Document* document;
  SanitizedPickle sanitized;
  Ids storages;
};

Loader make_loader(const Held& held, std::string_view unknown, const std::vector<std::string>& trusted,
                   bool whole_tensors) {
  using Unknown = SanitizeOptions::Unknown;
  const SanitizeOptions options{unknown == "import"        ? Unknown::import
                                : unknown == "placeholder" ? Unknown::placeholder
                                                           : Unknown::error,
                                {trusted.begin(), trusted.end()},
                                whole_tensors};
  return {&held.document, sanitize_pickle(held.document, options), used_storages(held.document)};
}

std::vector<std::pair<std::string, Ids>> by_device(const Loader& loader) {
  std::map<std::string, Ids> groups;
  for (const StorageId id : loader.storages)
    groups[loading_device(loader.document->storages[id]).str()].push_back(id);
  return {groups.begin(), groups.end()};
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

/// Puts a CPU tensor or untyped storage, as the sanitized wants it, into `slots[id]`.
void read_host(const Loader& loader, const Ids& ids, const nb::list& slots, const TensorMaker& maker,
               bool verify, Mapping mapping) {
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

StagedStorages open_windows(const Loader& loader, const Ids& ids, bool verify) {
  return {loader.document, ids, StagedReader(blobs_of(*loader.document, ids), verify)};
}

/// Each slice is (index, offset in that blob, size, offset in the window).
auto fill(StagedStorages& windows, std::uintptr_t address, std::size_t size) {
  std::vector<std::tuple<std::size_t, std::uint64_t, std::uint64_t, std::uint64_t>> slices;
  for (const StagedReader::Slice& slice : windows.blobs.fill({to_pointer(address), size}, check_signals)) {
    slices.emplace_back(slice.blob, slice.offset, slice.size, slice.at);
  }
  if (const std::optional<BlobDamage>& damage = windows.blobs.damage()) {
    fail_damaged_storage(*windows.document, windows.storages[damage->blob], damage->cause);
  }
  return slices;
}

}  // namespace

void bind_loading(nb::module_& module) {
  using Released = nb::call_guard<nb::gil_scoped_release>;
  nb::enum_<Mapping>(module, "Mapping")
      .value("none", Mapping::none)
      .value("copy_on_write", Mapping::copy_on_write)
      .value("shared", Mapping::shared);
  nb::class_<TensorMaker>(module, "TensorMaker")
      .def(nb::init<nb::handle, nb::object>(), nb::arg().none(), nb::arg());
  nb::class_<StagedStorages>(module, "StagedStorages").def("fill", fill, Released());
  nb::class_<Loader>(module, "Loader")
      .def_static("prepare", make_loader, nb::keep_alive<0, 1>(), Released())
      .def_prop_ro("slot_count", [](const Loader& loader) { return loader.document->storages.size(); })
      .def("pickle",
           [](const Loader& loader) {
             return nb::bytes(loader.sanitized.pickle.data(), loader.sanitized.pickle.size());
           })
      .def("devices", storage_devices)
      .def("by_device", by_device)
      .def("sizes", sizes)
      .def("read_host", read_host)
      .def("windows", open_windows, nb::keep_alive<0, 1>(), Released());
}

}  // namespace ferry::python
