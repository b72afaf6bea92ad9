// Python's unbounded integers, as little-endian two's complement bytes.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace ferry::detail {

/// Decimal conversion is quadratic, so it stops where Python's does.
inline constexpr std::size_t kMaxDecimalDigits = 4300;

/// Nothing if `decimal` is not an integer or is too long.
[[nodiscard]] std::optional<std::string> big_integer_from_decimal(std::string_view decimal);

/// Nothing if the number is too long.
[[nodiscard]] std::optional<std::string> big_integer_to_decimal(std::string_view bytes);

/// The same number without the high bytes that only repeat its sign.
[[nodiscard]] std::string_view trim_big_integer(std::string_view bytes);

/// The value of at most eight bytes.
[[nodiscard]] std::int64_t small_integer(std::string_view bytes);

}  // namespace ferry::detail
