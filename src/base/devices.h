// Device spellings beyond the public Device class.
#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "tensorferry/device.h"

namespace ferry::detail {

/// The device that a string such as a config's "cuda:3" names, if it is exactly a well-known one.
[[nodiscard]] std::optional<Device> known_device(std::string_view text);

/// Reads what a person typed, like Device's constructor, but also accepts the types of `present`: a file
/// or a process may know backends that this library does not.
[[nodiscard]] Device parse_device(std::string_view typed, std::span<const Device> present);

/// True if `pattern` is `device`, or is its type with no index.
[[nodiscard]] bool matches(const Device& pattern, const Device& device);

}  // namespace ferry::detail
