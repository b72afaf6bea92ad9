// Knows the devices that this process can use. It defines the `auto` map and the error for a missing device.
#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "load/api_language.h"
#include "tensorferry/device.h"

namespace ferry::detail {

/// The devices that PyTorch reports to a front end. The CPU and meta are always available.
struct HostDevices {
  std::vector<Device> accelerators;     ///< Each has an index. The preferred type comes first.
  std::optional<Device> rank_device{};  ///< Under torch.distributed, this rank's current accelerator.

  [[nodiscard]] bool has(const Device& device) const;

  /// Returns the device where `auto` puts a storage that was saved on `saved`.
  [[nodiscard]] Device fold(const Device& saved) const;
};

/// Throws ErrorKind::device unless the host has all of `wanted`. `saved` are the devices in `file`.
void require_devices(const HostDevices& host, std::span<const Device> wanted, std::span<const Device> saved,
                     std::string_view file, ApiLanguage language = ApiLanguage::python);

}  // namespace ferry::detail
