// Converts between the engine's dtypes and devices and those of LibTorch.
//
// LibTorch ships a copy of fmt that may hide the engine's, so nothing in this folder calls detail::text().
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>
#include <vector>

#include "load/host_devices.h"
#include "tensorferry/dtype.h"

namespace ferry::detail {

[[nodiscard]] c10::ScalarType to_torch(DType dtype);
/// Returns nothing for a dtype that the engine does not know. from_torch() throws for it.
[[nodiscard]] std::optional<DType> known_dtype(c10::ScalarType dtype);
[[nodiscard]] DType from_torch(c10::ScalarType dtype);
[[nodiscard]] inline Device from_torch(c10::Device device) { return Device::from_tag(device.str()); }

[[nodiscard]] HostDevices host_devices();

/// Parses a device that the caller wrote. Its backend may be one of the file's, or one of this process.
[[nodiscard]] Device typed_device(const std::string& typed, std::vector<Device> present);

/// Returns true if the tensor's values are simply elements of its storage.
[[nodiscard]] inline bool is_dense(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && !tensor.is_quantized() && !tensor.is_nested() &&
         tensor.has_storage();
}

[[nodiscard]] at::Tensor as_bytes(const c10::Storage& storage);

/// Passes the engine's warnings to LibTorch's handler.
void warn(const std::vector<std::string>& warnings);

}  // namespace ferry::detail
