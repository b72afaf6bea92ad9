#include "base/big_integer.h"

#include <algorithm>
#include <cstring>

namespace ferry::detail {
namespace {

bool is_negative(std::string_view bytes) {
  return !bytes.empty() && static_cast<unsigned char>(bytes.back()) >= 0x80;
}

void negate(std::string& bytes) {
  unsigned carry = 1;
  for (char& byte : bytes) {
    carry += 0xFFU - static_cast<unsigned char>(byte);
    byte = static_cast<char>(carry);
    carry >>= 8U;
  }
}

}  // namespace

std::optional<std::string> big_integer_from_decimal(std::string_view decimal) {
  const bool negative = decimal.starts_with('-');
  if (negative) decimal.remove_prefix(1);
  if (decimal.empty() || decimal.size() > kMaxDecimalDigits) return std::nullopt;
  std::string bytes(decimal.size() / 2 + 2, '\0');
  for (const char digit : decimal) {
    if (digit < '0' || digit > '9') return std::nullopt;
    auto carry = static_cast<unsigned>(digit - '0');
    for (char& byte : bytes) {
      carry += 10U * static_cast<unsigned char>(byte);
      byte = static_cast<char>(carry);
      carry >>= 8U;
    }
  }
  if (negative) negate(bytes);
  return bytes;
}

std::optional<std::string> big_integer_to_decimal(std::string_view bytes) {
  if (bytes.size() > kMaxDecimalDigits * 2 / 5) return std::nullopt;
  std::string magnitude(bytes);
  if (is_negative(bytes)) negate(magnitude);
  std::string digits;
  do {
    unsigned remainder = 0;
    for (auto byte = magnitude.rbegin(); byte != magnitude.rend(); ++byte) {
      remainder = remainder << 8U | static_cast<unsigned char>(*byte);
      *byte = static_cast<char>(remainder / 10);
      remainder %= 10;
    }
    digits += static_cast<char>('0' + remainder);
    magnitude.erase(magnitude.find_last_not_of('\0') + 1);
  } while (!magnitude.empty());
  if (is_negative(bytes)) digits += '-';
  std::ranges::reverse(digits);
  return digits;
}

std::string_view trim_big_integer(std::string_view bytes) {
  while (bytes.size() > 1 &&
         bytes.back() == (is_negative(bytes.substr(0, bytes.size() - 1)) ? '\xFF' : '\0')) {
    bytes.remove_suffix(1);
  }
  return bytes;
}

std::int64_t small_integer(std::string_view bytes) {
  std::int64_t value = is_negative(bytes) ? -1 : 0;
  if (!bytes.empty()) std::memcpy(&value, bytes.data(), bytes.size());
  return value;
}

}  // namespace ferry::detail
