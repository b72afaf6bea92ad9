// Knows the operators and packed weights that exist for only one type of device.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "tensorferry/device.h"

namespace ferry::detail {

struct OperatorDevice {
  Device type;
  std::string what;  ///< See DeviceBinding::what.
};

/// `name` is a name in TorchScript source, or the target of a node in an exported graph.
[[nodiscard]] std::optional<OperatorDevice> operator_device(std::string_view name);

}  // namespace ferry::detail
