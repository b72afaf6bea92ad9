// Parses and matches device names, where the public Device class is not enough.
#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "tensorferry/device.h"

namespace ferry::detail {

/// Returns the device that a string names, such as "cuda:3" in a config. The string must be exactly the name
/// of a well-known device.
[[nodiscard]] std::optional<Device> known_device(std::string_view text);

/// Parses user input as Device's constructor does, but also accepts the device types in `present`, because a
/// file or a process may use backends that this library does not know.
[[nodiscard]] Device parse_device(std::string_view typed, std::span<const Device> present);

/// Returns true if `pattern` is `device`, or is its type with no index.
[[nodiscard]] bool matches(const Device& pattern, const Device& device);

}  // namespace ferry::detail
