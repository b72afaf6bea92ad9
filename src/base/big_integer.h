// Converts Python's unbounded integers, which are held as little-endian two's complement bytes.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace ferry::detail {

/// Decimal conversion takes quadratic time, so it has the same limit as in Python.
inline constexpr std::size_t kMaxDecimalDigits = 4300;

/// Returns nullopt if `decimal` is not an integer or is too long.
[[nodiscard]] std::optional<std::string> big_integer_from_decimal(std::string_view decimal);

/// Returns nullopt if the number is too long.
[[nodiscard]] std::optional<std::string> big_integer_to_decimal(std::string_view bytes);

/// Returns the same number without the high bytes that only repeat its sign.
[[nodiscard]] std::string_view trim_big_integer(std::string_view bytes);

/// Returns the value of an integer that has at most eight bytes.
[[nodiscard]] std::int64_t small_integer(std::string_view bytes);

}  // namespace ferry::detail
