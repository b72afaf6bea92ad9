// The floating-point formats and the scalar loop, which the cast kernels of every processor build on.
//
// Every cast goes through float32 and gives the nearest value, as PyTorch 2.16 does. PyTorch 2.6 rounds
// float64 to a 16-bit type twice, and so can be one step off right beside a tie.
//
// Which NaN PyTorch gives can depend on the item's position, as its vector loops and their scalar tails
// disagree. Here it is always that of its vector loops on x86.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "kernels/casts.h"

namespace ferry::detail::casts {

inline constexpr std::uint32_t kSign = 0x80000000;
inline constexpr std::uint32_t kInfinity = 0x7F800000;

inline std::uint32_t bits_of(float value) { return std::bit_cast<std::uint32_t>(value); }
inline float float_of(std::uint32_t bits) { return std::bit_cast<float>(bits); }

/// Drops the low `count` bits, rounding to the nearest and ties to even.
inline std::uint32_t round_off(std::uint32_t bits, std::uint32_t count) {
  return (bits + (1U << (count - 1)) - 1 + ((bits >> count) & 1)) >> count;
}

// Each format converts one item to and from float32.

struct Float64 {
  using Item = double;
  static float to_float(Item item) { return static_cast<float>(item); }
  static Item from_float(float value) { return value; }
};

/// Reads float64 for a cast to a 16-bit type, rounding to odd: an inexact float32 is truncated and has its
/// last bit set, so that the second rounding cannot mistake it for a tie.
struct Float64RoundedToOdd {
  using Item = double;
  static float to_float(Item item) {
    const auto nearest = static_cast<float>(item);
    const double magnitude = std::abs(static_cast<double>(nearest));
    if (!std::islessgreater(magnitude, std::abs(item))) return nearest;
    return float_of((bits_of(nearest) - (magnitude > std::abs(item) ? 1 : 0)) | 1);
  }
};

struct Float32 {
  using Item = float;
  static float to_float(Item item) { return item; }
  static Item from_float(float value) { return value; }
};

struct Float16 {
  using Item = std::uint16_t;
  static constexpr std::uint32_t kRebias = (127 - 15) << 23;

  static float to_float(Item item) {
    const std::uint32_t sign = (item & 0x8000U) << 16;
    const std::uint32_t magnitude = item & 0x7FFFU;
    if (magnitude > 0x7C00) return float_of(sign | 0x7FC00000 | (magnitude << 13));  // A NaN becomes quiet.
    if (magnitude == 0x7C00) return float_of(sign | kInfinity);
    if (magnitude < 0x0400) return float_of(sign | bits_of(static_cast<float>(magnitude) * 0x1p-24F));
    return float_of(sign | ((magnitude << 13) + kRebias));
  }

  static Item from_float(float value) {
    return static_cast<Item>(((bits_of(value) & kSign) >> 16) | narrow_magnitude(bits_of(value) & ~kSign));
  }

  static std::uint32_t narrow_magnitude(std::uint32_t magnitude) {
    if (magnitude > kInfinity) return 0x7E00 | ((magnitude >> 13) & 0x3FF);
    if (magnitude >= bits_of(0x1p16F)) return 0x7C00;
    if (magnitude >= bits_of(0x1p-14F)) return round_off(magnitude - kRebias, 13);
    if (magnitude < bits_of(0x1p-25F)) return 0;
    return round_off((magnitude & 0x7FFFFF) | 0x800000, 126 - (magnitude >> 23));
  }
};

/// Every NaN converts to the bit pattern `NaN`.
template <std::uint16_t NaN>
struct BFloat16 {
  using Item = std::uint16_t;
  static float to_float(Item item) { return float_of(std::uint32_t{item} << 16); }
  static Item from_float(float value) {
    return (bits_of(value) & ~kSign) > kInfinity ? NaN : static_cast<Item>(round_off(bits_of(value), 16));
  }
};

template <typename From, typename To>
struct ScalarLoop {
  static void run(const std::byte* in, std::byte* out, std::size_t count) {
    for (std::size_t i = 0; i < count; ++i) {
      typename From::Item item{};
      std::memcpy(&item, in + i * sizeof item, sizeof item);
      const typename To::Item result = To::from_float(From::to_float(item));
      std::memcpy(out + i * sizeof result, &result, sizeof result);
    }
  }
};

template <template <typename, typename> class Loop, typename From>
CastKernel choose(DType to) {
  switch (to) {
    case DType::float64: return Loop<From, Float64>::run;
    case DType::float32: return Loop<From, Float32>::run;
    case DType::float16: return Loop<From, Float16>::run;
    default: return Loop<From, BFloat16<std::is_same_v<From, Float16> ? 0x7FC0 : 0xFFFF>>::run;
  }
}

/// Returns the instance of `Loop` that casts between two dtypes.
template <template <typename, typename> class Loop>
CastKernel choose(DType from, DType to) {
  switch (from) {
    case DType::float64:
      return to == DType::float32 ? Loop<Float64, Float32>::run : choose<Loop, Float64RoundedToOdd>(to);
    case DType::float32: return choose<Loop, Float32>(to);
    case DType::float16: return choose<Loop, Float16>(to);
    default: return choose<Loop, BFloat16<0xFFFF>>(to);
  }
}

/// Returns a vector kernel, or null if this processor can run none. It exists for x86-64 and for 64-bit Arm.
[[nodiscard]] CastKernel tuned_cast(DType from, DType to);

}  // namespace ferry::detail::casts
