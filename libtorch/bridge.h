// Between the core's dtypes and devices and LibTorch's.
//
// LibTorch ships a copy of fmt that may hide the core's, so nothing in this folder calls detail::text().
#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

#include "load/host_devices.h"
#include "tensorferry/dtype.h"

namespace ferry::detail {

[[nodiscard]] c10::ScalarType to_torch(DType dtype);
[[nodiscard]] DType from_torch(c10::ScalarType dtype);
[[nodiscard]] inline Device from_torch(c10::Device device) { return Device::from_tag(device.str()); }

[[nodiscard]] HostDevices host_devices();

/// Reads a device that a caller typed, which may be of a backend in the file or in this process.
[[nodiscard]] Device typed_device(const std::string& typed, std::vector<Device> present);

[[nodiscard]] at::Tensor as_bytes(const c10::Storage& storage);

/// A host buffer for copies to or from `device`, pinned if its backend offers that.
[[nodiscard]] at::Tensor staging_buffer(std::int64_t size, c10::Device device);

/// Passes the core's warnings to LibTorch's handler.
void warn(const std::vector<std::string>& warnings);

}  // namespace ferry::detail
