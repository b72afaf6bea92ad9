// Lets the engine read storages on a device through PyTorch's Python API.
#pragma once

#include "bindings.h"
#include "io/sources/device_source.h"

namespace ferry::python {

/// The storages of one save that are on one device.
struct DeviceStorages {
  std::shared_ptr<DeviceSource> source;
};

void bind_device_storages(nb::module_& module);

}  // namespace ferry::python
