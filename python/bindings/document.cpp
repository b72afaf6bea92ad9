// Binds what loading and saving live objects need of a document, beyond the members of ferry::Checkpoint.
#include "graph/selection.h"
#include "graph/values.h"
#include "ops/move_devices.h"
#include "ops/snapshot.h"
#include "records.h"

namespace ferry::python {
namespace {

/// Returns the device of each used storage that a `map_location` function may move, or else of each other
/// one, in the order of their first use.
nb::typed<nb::dict, StorageId, Device> devices_by_storage(const Held& held, bool movable) {
  nb::dict devices;
  for (const StorageId id : used_storages(held.document)) {
    const Storage& storage = held.document.storages[id];
    if (movable == (!storage.placed && !storage.host_only)) devices[nb::int_(id)] = storage.device;
  }
  return devices;
}

void set_devices(Held& held, const std::map<StorageId, Device>& devices) {
  assign_devices(held.document, std::vector<std::pair<StorageId, Device>>(devices.begin(), devices.end()));
}

void take_snapshot(SnapshotBuffer& buffer, Held& held) {
  without_gil([&] { buffer.take(held.document, check_signals); });
  held.owners.clear();
}

}  // namespace

void bind_document(nb::module_& module, nb::class_<Held>& type) {
  type.def_prop_ro("end",
                   [](const Held& held) { return held.document.file_size - held.document.trailing_bytes; })
      .def(
          "matches",
          [](const Held& held, std::string_view selector) {
            return selects_anything(Outline(held.document), Selector(selector));
          },
          "selector"_a)
      .def("storage_devices", devices_by_storage, nb::kw_only(), "movable"_a)
      .def(
          "owner",
          [](const Held& held, StorageId id) -> nb::any {
            return nb::borrow<nb::any>(id < held.owners.size() ? held.owners[id].ptr() : Py_None);
          },
          "storage"_a)
      .def("set_devices", set_devices, "devices"_a);

  nb::class_<SnapshotBuffer>(module, "SnapshotBuffer")
      .def(nb::init<>())
      .def("take", take_snapshot, "document"_a)
      .def("mark_reclaimable", &SnapshotBuffer::mark_reclaimable, Released());
}

}  // namespace ferry::python
