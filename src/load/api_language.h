#pragma once

#include <cstdint>

namespace ferry::detail {

/// The API language that error hints use.
enum class ApiLanguage : std::uint8_t { python, cpp };

/// Returns the argument that turns strict loading off.
[[nodiscard]] constexpr const char* non_strict_argument(ApiLanguage language) {
  return language == ApiLanguage::cpp ? ".strict = false" : "strict=False";
}

}  // namespace ferry::detail
