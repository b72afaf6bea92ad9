// Binds the parsing of device names, device maps and the host's devices.
#include "base/devices.h"

#include "load/host_devices.h"
#include "records.h"

namespace ferry::python {

void bind_devices(nb::module_& module) {
  using Devices = std::vector<Device>;
  module.def(
      "parse_device", [](std::string_view typed, const Devices& known) { return parse_device(typed, known); },
      "typed"_a, "known"_a);

  nb::class_<DeviceMap>(module, "Map")
      .def(nb::init<>())
      .def_static(
          "to", [](Device device) { return DeviceMap(std::move(device)); }, "device"_a)
      .def_static(
          "pairs", [](DeviceMap::Pairs pairs) { return DeviceMap(std::move(pairs)); }, "pairs"_a)
      .def("__call__", &DeviceMap::operator(), "saved"_a);

  nb::class_<HostDevices>(module, "Host")
      .def(nb::init<Devices, std::optional<Device>>(), "accelerators"_a, "rank_device"_a.none())
      .def("has", &HostDevices::has, "device"_a)
      .def("fold", &HostDevices::fold, "saved"_a)
      .def(
          "require",
          [](const HostDevices& host, const Devices& wanted, const Devices& saved, std::string_view file) {
            require_devices(host, wanted, saved, file);
          },
          "wanted"_a, "saved"_a, "file"_a);
}

}  // namespace ferry::python
