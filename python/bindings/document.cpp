// Looking at a document and editing it.
#include "bindings.h"
#include "graph/selection.h"
#include "graph/values.h"
#include "inventory/inventory.h"
#include "ops/device_report.h"
#include "ops/edit.h"
#include "ops/move_devices.h"
#include "ops/snapshot.h"

namespace ferry::python {
namespace {

using Texts = std::vector<std::string>;

Texts edit(Held& held, Texts keep, Texts drop, std::optional<std::string> root,
           const std::vector<std::pair<std::string, std::string>>& place, const DeviceMap& map) {
  Edits edits{.keep = std::move(keep), .drop = std::move(drop), .map = map, .root = std::move(root)};
  for (const auto& [selector, tag] : place) edits.place.emplace_back(selector, Device::from_tag(tag));
  return apply_edits(held.document, edits).warnings;
}

Texts devices(const Held& held) {
  Texts tags;
  for (const Device& device : devices_in(held.document)) tags.push_back(device.str());
  return tags;
}

/// The used storages as (id, saved or mapped device, whether a function may still move it).
std::vector<std::tuple<StorageId, std::string, bool>> storages(const Held& held) {
  std::vector<std::tuple<StorageId, std::string, bool>> rows;
  for (const StorageId id : used_storages(held.document)) {
    const Storage& storage = held.document.storages[id];
    rows.emplace_back(id, storage.device.str(), !storage.placed && !storage.host_only);
  }
  return rows;
}

void set_devices(Held& held, const std::vector<std::pair<StorageId, std::string>>& answers) {
  std::vector<std::pair<StorageId, Device>> devices;
  devices.reserve(answers.size());
  for (const auto& [id, tag] : answers) devices.emplace_back(id, Device::from_tag(tag));
  assign_devices(held.document, devices);
}

void take_snapshot(SnapshotBuffer& buffer, Held& held) {
  without_gil([&] { buffer.take(held.document, check_signals); });
  held.owners.clear();
}

}  // namespace

void bind_document(nb::module_& module) {
  using Released = nb::call_guard<nb::gil_scoped_release>;
  nb::class_<Held>(module, "Document")
      .def_prop_ro("name", [](const Held& held) { return held.document.name; })
      .def_prop_ro("end",
                   [](const Held& held) { return held.document.file_size - held.document.trailing_bytes; })
      .def_prop_ro("other_bytes", [](const Held& held) { return held.document.trailing_bytes; })
      .def(
          "inventory", [](const Held& held) { return make_inventory(held.document); }, Released())
      .def("devices", devices, Released())
      .def("matches",
           [](const Held& held, std::string_view selector) {
             return selects_anything(Outline(held.document), Selector(selector));
           })
      .def("edit", edit, nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), Released())
      .def("storages", storages)
      .def("owner", [](const Held& held,
                       StorageId id) { return id < held.owners.size() ? held.owners[id] : nb::none(); })
      .def("set_devices", set_devices);

  nb::class_<SnapshotBuffer>(module, "SnapshotBuffer")
      .def(nb::init<>())
      .def("take", take_snapshot)
      .def("mark_reclaimable", &SnapshotBuffer::mark_reclaimable, Released());
}

}  // namespace ferry::python
