// Reads and writes little-endian integers, which is how the file formats store them.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <string>

namespace ferry::detail {

static_assert(std::endian::native == std::endian::little, "tensorferry needs a little-endian host");

template <typename T>
[[nodiscard]] T load_le(const void* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

/// Appends the low sizeof(T) bytes of `value`.
template <typename T>
void append_le(std::string& out, std::uint64_t value) {
  out.append(reinterpret_cast<const char*>(&value), sizeof(T));
}

}  // namespace ferry::detail
