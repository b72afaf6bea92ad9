// Device spellings, device maps and the host's devices.
#include "base/devices.h"

#include "bindings.h"
#include "load/host_devices.h"

namespace ferry::python {

std::vector<Device> to_devices(const std::vector<std::string>& tags) {
  std::vector<Device> devices;
  devices.reserve(tags.size());
  for (const std::string& tag : tags) devices.push_back(Device::from_tag(tag));
  return devices;
}

void bind_devices(nb::module_& module) {
  using Tags = std::vector<std::string>;
  module.def("parse_device", [](std::string_view typed, const Tags& known) {
    return parse_device(typed, to_devices(known)).str();
  });

  nb::class_<DeviceMap>(module, "Map")
      .def(nb::init<>())
      .def_static("to", [](std::string_view tag) { return DeviceMap(Device::from_tag(tag)); })
      .def_static("pairs",
                  [](const std::vector<std::pair<std::string, std::string>>& tags) {
                    DeviceMap::Pairs pairs;
                    for (const auto& [from, to] : tags)
                      pairs.emplace_back(Device::from_tag(from), Device::from_tag(to));
                    return DeviceMap(std::move(pairs));
                  })
      .def("__call__",
           [](const DeviceMap& map, std::string_view tag) { return map(Device::from_tag(tag)).str(); });

  nb::class_<HostDevices>(module, "Host")
      .def(
          "__init__",
          [](HostDevices* host, const Tags& accelerators, const std::optional<std::string>& rank_device) {
            new (host)
                HostDevices{to_devices(accelerators),
                            rank_device ? std::optional(Device::from_tag(*rank_device)) : std::nullopt};
          },
          nb::arg(), nb::arg().none())
      .def("has",
           [](const HostDevices& host, std::string_view tag) { return host.has(Device::from_tag(tag)); })
      .def("fold", [](const HostDevices& host,
                      std::string_view tag) { return host.fold(Device::from_tag(tag)).str(); })
      .def("require",
           [](const HostDevices& host, const Tags& wanted, const Tags& saved, std::string_view file) {
             require_devices(host, to_devices(wanted), to_devices(saved), file);
           });
}

}  // namespace ferry::python
