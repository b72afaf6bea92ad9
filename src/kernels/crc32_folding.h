// The constants for computing a CRC-32 by carry-less multiplication.
//
// A CRC is the remainder of the message, read as a polynomial, so any 16 bytes may be replaced by their
// product with x^n mod P, added n bits later. Two carry-less multiplications do that. A kernel folds the
// message down to its last 16 bytes in this way.
#pragma once

#include <cstdint>

namespace ferry::detail::crc_folding {

// Polynomials are bit-reflected, as in zip: the top bit is the coefficient of x^0.
inline constexpr std::uint32_t kPolynomial = 0xEDB88320;
inline constexpr std::uint32_t kOne = 0x80000000;

constexpr std::uint32_t multiply(std::uint32_t a, std::uint32_t b) {
  std::uint32_t product = 0;
  for (; a != 0; a <<= 1) {
    product ^= (a & kOne) != 0 ? b : 0;
    b = (b >> 1) ^ ((b & 1) != 0 ? kPolynomial : 0);
  }
  return product;
}

/// Returns x^(8 * bytes) mod P, by which a remainder is multiplied when that many bytes follow it.
constexpr std::uint32_t shift_by(std::uint64_t bytes) {
  std::uint32_t power = kOne;
  for (std::uint32_t square = kOne >> 8; bytes != 0; bytes >>= 1, square = multiply(square, square)) {
    if ((bytes & 1) != 0) power = multiply(power, square);
  }
  return power;
}

/// These factors move the two halves of a 16-byte lane `Distance` bytes on. A reflected product comes out one
/// bit low, hence the shift.
template <std::uint64_t Distance>
inline constexpr std::int64_t kLowFactor = std::int64_t{shift_by(Distance + 4)} << 1;
template <std::uint64_t Distance>
inline constexpr std::int64_t kHighFactor = std::int64_t{shift_by(Distance - 4)} << 1;

}  // namespace ferry::detail::crc_folding
