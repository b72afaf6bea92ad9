// The loops behind summarize(). They are written on the compiler's vector types, so that each processor's
// file gets its own instructions by inlining them.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <type_traits>

#include "kernels/summary.h"

namespace ferry::detail::summaries {

using Loop = void (*)(const std::byte* in, std::size_t count, Summary& summary);

/// A block is summed in the elements' own precision, so it has to be short. It also fits the first cache.
inline constexpr std::size_t kBlockElements = 2048;

template <typename T>
[[gnu::always_inline]] inline T element(const std::byte* in, std::size_t index) {
  T value{};
  std::memcpy(&value, in + index * sizeof value, sizeof value);
  return value;
}

/// A NaN or an infinity makes the sum of its block one too. Only such a block is looked at number by number.
template <typename T, std::size_t VectorBytes>
[[gnu::always_inline]] inline void add_floats(const std::byte* in, std::size_t count, Summary& summary) {
  using Vector [[gnu::vector_size(VectorBytes)]] = T;
  constexpr std::size_t kLanes = VectorBytes / sizeof(T);
  constexpr std::size_t kStep = 4 * kLanes;
  while (count > 0) {
    const std::size_t size = count < kStep ? count : std::min(count / kStep * kStep, kBlockElements);
    Summary block{.finite = size};
    if (size >= kStep) {
      Vector low = Vector{} + std::numeric_limits<T>::infinity();
      Vector high = -low;
      Vector first_sum{};
      Vector second_sum{};
      for (const std::byte* at = in; at < in + size * sizeof(T); at += 4 * VectorBytes) {
        Vector a, b, c, d;
        std::memcpy(&a, at, VectorBytes);
        std::memcpy(&b, at + VectorBytes, VectorBytes);
        std::memcpy(&c, at + 2 * VectorBytes, VectorBytes);
        std::memcpy(&d, at + 3 * VectorBytes, VectorBytes);
        first_sum += a + b;
        second_sum += c + d;
        const Vector low_ab = a < b ? a : b, low_cd = c < d ? c : d;
        const Vector high_ab = a > b ? a : b, high_cd = c > d ? c : d;
        const Vector least = low_ab < low_cd ? low_ab : low_cd;
        const Vector most = high_ab > high_cd ? high_ab : high_cd;
        low = least < low ? least : low;
        high = most > high ? most : high;
      }
      double sum = 0;
      for (std::size_t lane = 0; lane < kLanes; ++lane) {
        sum += static_cast<double>(first_sum[lane]) + static_cast<double>(second_sum[lane]);
        block.min = std::min(block.min, static_cast<double>(low[lane]));
        block.max = std::max(block.max, static_cast<double>(high[lane]));
      }
      block.sum = sum;
    }
    if (size >= kStep && std::isfinite(block.sum)) {
      summary.merge(block);
    } else {
      for (std::size_t i = 0; i < size; ++i) summary.add(element<T>(in, i));
    }
    in += size * sizeof(T);
    count -= size;
  }
}

template <typename T>
[[gnu::always_inline]] inline void add_integers(const std::byte* in, std::size_t count, Summary& summary) {
  using Sum = std::conditional_t<sizeof(T) <= 2, std::int32_t,
                                 std::conditional_t<sizeof(T) == 4, std::int64_t, __int128_t>>;
  for (std::size_t start = 0; start < count; start += kBlockElements) {
    const std::size_t end = std::min(count, start + kBlockElements);
    T low = std::numeric_limits<T>::max();
    T high = std::numeric_limits<T>::min();
    Sum sum = 0;
    for (std::size_t i = start; i < end; ++i) {
      const T value = element<T>(in, i);
      low = std::min(low, value);
      high = std::max(high, value);
      sum += value;
    }
    summary.merge(
        {static_cast<long double>(sum), static_cast<double>(low), static_cast<double>(high), end - start});
  }
}

template <typename T, std::size_t VectorBytes>
[[gnu::always_inline]] inline void add_numbers(const std::byte* in, std::size_t count, Summary& summary) {
  if constexpr (std::is_floating_point_v<T>) {
    add_floats<T, VectorBytes>(in, count, summary);
  } else {
    add_integers<T>(in, count, summary);
  }
}

/// Returns the instance of `Loops` for a dtype that C++ has too, and otherwise null.
template <template <typename> class Loops>
Loop choose(DType dtype) {
  switch (dtype) {
    case DType::float64: return Loops<double>::run;
    case DType::float32: return Loops<float>::run;
    case DType::int64: return Loops<std::int64_t>::run;
    case DType::int32: return Loops<std::int32_t>::run;
    case DType::int16: return Loops<std::int16_t>::run;
    case DType::int8: return Loops<std::int8_t>::run;
    case DType::uint64: return Loops<std::uint64_t>::run;
    case DType::uint32: return Loops<std::uint32_t>::run;
    case DType::uint16: return Loops<std::uint16_t>::run;
    case DType::uint8:
    case DType::boolean: return Loops<std::uint8_t>::run;
    default: return nullptr;
  }
}

#if defined(__x86_64__)
/// Returns an AVX2 loop, or null if this processor cannot run it.
[[nodiscard]] Loop x86_loop(DType dtype);
#endif

}  // namespace ferry::detail::summaries
