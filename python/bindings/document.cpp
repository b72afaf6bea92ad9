// Binds what loading and saving live objects need of a document, beyond the members of ferry::Checkpoint.
#include "base/fail.h"
#include "codec/zip_writer.h"
#include "formats/torch/byte_order.h"
#include "graph/dill.h"
#include "graph/selection.h"
#include "graph/values.h"
#include "ops/move_devices.h"
#include "ops/save.h"
#include "ops/snapshot.h"
#include "ops/verify.h"
#include "records.h"

namespace ferry::python {
namespace {

/// Returns the devices of the used storages that a `map_location` function may move or, if `movable` is
/// false, of those that it may not. They come in the order of their first use.
nb::typed<nb::dict, StorageId, Device> devices_by_storage(const PythonDocument& wrapper, bool movable) {
  nb::dict devices;
  for (const StorageId id : used_storages(wrapper.document)) {
    const Storage& storage = wrapper.document.storages[id];
    if (movable == (!storage.placed && !storage.host_only)) devices[nb::int_(id)] = storage.device;
  }
  return devices;
}

/// Returns the selectors that match nothing.
std::vector<std::string> unmatched(const PythonDocument& wrapper, const std::vector<std::string>& selectors) {
  std::vector<std::string> found;
  const std::vector<std::vector<EntryId>> tops = find_tops(Outline(wrapper.document, {selectors}), selectors);
  for (std::size_t i = 0; i < tops.size(); ++i) {
    if (tops[i].empty()) found.push_back(selectors[i]);
  }
  return found;
}

void set_devices(PythonDocument& wrapper, const std::map<StorageId, Device>& devices) {
  assign_devices(wrapper.document, std::vector<std::pair<StorageId, Device>>(devices.begin(), devices.end()));
}

/// Returns each used storage that is a range of another, with that one and the range's first byte.
std::map<StorageId, std::pair<StorageId, std::uint64_t>> storage_views(const PythonDocument& wrapper) {
  const std::vector<Storage>& storages = wrapper.document.storages;
  std::map<StorageId, std::pair<StorageId, std::uint64_t>> views;
  if (std::ranges::all_of(storages, [](const Storage& storage) { return storage.part_of == kNoStorage; }))
    return views;
  for (const StorageId id : used_storages(wrapper.document, Reach::own_file)) {
    const StorageId base = storages[id].part_of;
    if (base != kNoStorage && storages[base].device == storages[id].device)
      views[id] = {base, storages[id].blob.offset - storages[base].blob.offset};
  }
  return views;
}

void set_zip_style(PythonDocument& wrapper, std::int64_t alignment, bool checksums) {
  if (alignment < 1 || alignment > ZipWriter::kMaxAlignment) {
    fail(ErrorKind::argument, text("A zip file cannot align its records to {} bytes.", alignment),
         text("Set torch.utils.serialization.config.save.storage_alignment to a number from 1 to {}.",
              ZipWriter::kMaxAlignment));
  }
  wrapper.document.zip_style = {static_cast<std::uint16_t>(alignment), checksums};
}

void take_snapshot(SnapshotBuffer& buffer, PythonDocument& wrapper) {
  without_gil([&] { buffer.take(wrapper.document, check_signals); });
  wrapper.owners.clear();
}

}  // namespace

void bind_document(nb::module_& module, nb::class_<PythonDocument>& type) {
  type.def_prop_ro("end",
                   [](const PythonDocument& wrapper) {
                     const Document& document = wrapper.document;
                     const bool is_wrapped =
                         document.origin.archive || document.origin.compression != Compression::none;
                     return document.file_size - (is_wrapped ? 0 : document.trailing_bytes);
                   })
      .def("unmatched", unmatched, "selectors"_a)
      .def("storage_devices", devices_by_storage, nb::kw_only(), "movable"_a)
      .def(
          "owner",
          [](const PythonDocument& wrapper, StorageId id) -> nb::any {
            return nb::borrow<nb::any>(id < wrapper.owners.size() ? wrapper.owners[id].ptr() : Py_None);
          },
          "storage"_a)
      .def(
          "refuse_own_input",
          [](const PythonDocument& wrapper, int descriptor) {
            // Closing the duplicate would release the caller's locks on the file, so `ferry.save` makes none.
            if (!wrapper.document.inputs.empty())
              refuse_own_input(wrapper.document, os::duplicate(descriptor, "the output"));
          },
          "descriptor"_a)
      .def("storage_views", storage_views)
      .def("holds_code_from_dill",
           [](const PythonDocument& wrapper) { return holds_code_from_dill(wrapper.document); })
      .def(
          "assume_big_endian", [](PythonDocument& wrapper) { assume_big_endian(wrapper.document); },
          Released())
      .def(
          "require_intact",
          [](const PythonDocument& wrapper) {
            require_intact(wrapper.document, used_storages(wrapper.document, Reach::own_file), check_signals);
          },
          Released())
      .def("set_zip_style", set_zip_style, "alignment"_a, "checksums"_a)
      .def("set_devices", set_devices, "devices"_a);

  nb::class_<SnapshotBuffer>(module, "SnapshotBuffer")
      .def(nb::init<>())
      .def("take", take_snapshot, "document"_a)
      .def("mark_reclaimable", &SnapshotBuffer::mark_reclaimable, Released());
}

}  // namespace ferry::python
