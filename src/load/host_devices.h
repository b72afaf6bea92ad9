// The devices that this process can use: the `auto` map, and the error for one that it lacks.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "tensorferry/device.h"

namespace ferry::detail {

/// What a front end has learnt from PyTorch. The CPU and meta are always there.
struct HostDevices {
  std::vector<Device> accelerators;     ///< Each with its index, and those of the preferred type first.
  std::optional<Device> rank_device{};  ///< Under torch.distributed, this rank's current accelerator.

  [[nodiscard]] bool has(const Device& device) const;

  /// Where `auto` puts a storage that was saved on `saved`.
  [[nodiscard]] Device fold(const Device& saved) const;
};

/// That in which a remedy is spelled.
enum class ApiLanguage : std::uint8_t { python, cpp };

/// Throws ErrorKind::device unless the host has all of `wanted`. `saved` are the devices in `file`.
void require_devices(const HostDevices& host, std::span<const Device> wanted, std::span<const Device> saved,
                     std::string_view file, ApiLanguage language = ApiLanguage::python);

}  // namespace ferry::detail
