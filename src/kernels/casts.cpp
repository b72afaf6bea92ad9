// Every cast goes through float32 and gives the nearest value, as PyTorch 2.16 does. PyTorch 2.6 rounds
// float64 to a 16-bit type twice, and so can be one step off right beside a tie.
//
// Which NaN PyTorch gives can depend on the item's position, as its vector loops and their scalar tails
// disagree. Here it is always that of its vector loops on x86.
#include "kernels/casts.h"

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>
#define FERRY_AVX2 [[gnu::target("avx2,f16c")]]
#endif

namespace ferry::detail {
namespace {

constexpr std::uint32_t kSign = 0x80000000;
constexpr std::uint32_t kInfinity = 0x7F800000;

std::uint32_t bits_of(float value) { return std::bit_cast<std::uint32_t>(value); }
float float_of(std::uint32_t bits) { return std::bit_cast<float>(bits); }

/// Drops the low `count` bits, rounding to the nearest and ties to even.
std::uint32_t round_off(std::uint32_t bits, std::uint32_t count) {
  return (bits + (1U << (count - 1)) - 1 + ((bits >> count) & 1)) >> count;
}

// Each format converts one item to and from float32, and on x86 also eight.

struct Float64 {
  using Item = double;
  static float widen(Item item) { return static_cast<float>(item); }
  static Item narrow(float value) { return value; }
#ifdef FERRY_AVX2
  FERRY_AVX2 static __m256 load(const std::byte* in) {
    const auto* items = reinterpret_cast<const double*>(in);
    return _mm256_set_m128(_mm256_cvtpd_ps(_mm256_loadu_pd(items + 4)),
                           _mm256_cvtpd_ps(_mm256_loadu_pd(items)));
  }
  FERRY_AVX2 static void store(std::byte* out, __m256 values) {
    auto* items = reinterpret_cast<double*>(out);
    _mm256_storeu_pd(items, _mm256_cvtps_pd(_mm256_castps256_ps128(values)));
    _mm256_storeu_pd(items + 4, _mm256_cvtps_pd(_mm256_extractf128_ps(values, 1)));
  }
#endif
};

/// Float64 on its way to a 16-bit type. An inexact float32 is cut towards zero and made odd, so that it
/// cannot pass for a tie when it is rounded again.
struct Float64RoundedToOdd {
  using Item = double;
  static float widen(Item item) {
    const auto nearest = static_cast<float>(item);
    const double size = std::abs(static_cast<double>(nearest));
    if (!std::islessgreater(size, std::abs(item))) return nearest;
    return float_of((bits_of(nearest) - (size > std::abs(item) ? 1 : 0)) | 1);
  }
#ifdef FERRY_AVX2
  FERRY_AVX2 static __m256 load(const std::byte* in) {
    return _mm256_set_m128(load_four(in + 32), load_four(in));
  }
  FERRY_AVX2 static __m128 load_four(const std::byte* in) {
    const __m256d items = _mm256_loadu_pd(reinterpret_cast<const double*>(in));
    const __m128 nearest = _mm256_cvtpd_ps(items);
    const __m256d wanted = _mm256_andnot_pd(_mm256_set1_pd(-0.0), items);
    const __m256d size = _mm256_andnot_pd(_mm256_set1_pd(-0.0), _mm256_cvtps_pd(nearest));
    const __m128i cut =
        _mm_add_epi32(_mm_castps_si128(nearest), narrow_mask(_mm256_cmp_pd(size, wanted, _CMP_GT_OQ)));
    return _mm_castsi128_ps(cut | _mm_srli_epi32(narrow_mask(_mm256_cmp_pd(size, wanted, _CMP_NEQ_OQ)), 31));
  }
  FERRY_AVX2 static __m128i narrow_mask(__m256d mask) {
    const __m256i even = _mm256_setr_epi32(0, 2, 4, 6, 0, 2, 4, 6);
    return _mm256_castsi256_si128(_mm256_permutevar8x32_epi32(_mm256_castpd_si256(mask), even));
  }
#endif
};

struct Float32 {
  using Item = float;
  static float widen(Item item) { return item; }
  static Item narrow(float value) { return value; }
#ifdef FERRY_AVX2
  FERRY_AVX2 static __m256 load(const std::byte* in) {
    return _mm256_loadu_ps(reinterpret_cast<const float*>(in));
  }
  FERRY_AVX2 static void store(std::byte* out, __m256 values) {
    _mm256_storeu_ps(reinterpret_cast<float*>(out), values);
  }
#endif
};

struct Float16 {
  using Item = std::uint16_t;
  static constexpr std::uint32_t kRebias = (127 - 15) << 23;

  static float widen(Item item) {
    const std::uint32_t sign = (item & 0x8000U) << 16;
    const std::uint32_t size = item & 0x7FFFU;
    if (size > 0x7C00) return float_of(sign | 0x7FC00000 | (size << 13));  // A NaN becomes quiet.
    if (size == 0x7C00) return float_of(sign | kInfinity);
    if (size < 0x0400) return float_of(sign | bits_of(static_cast<float>(size) * 0x1p-24F));
    return float_of(sign | ((size << 13) + kRebias));
  }

  static Item narrow(float value) {
    return static_cast<Item>(((bits_of(value) & kSign) >> 16) | narrow_size(bits_of(value) & ~kSign));
  }

  static std::uint32_t narrow_size(std::uint32_t size) {
    if (size > kInfinity) return 0x7E00 | ((size >> 13) & 0x3FF);
    if (size >= bits_of(0x1p16F)) return 0x7C00;
    if (size >= bits_of(0x1p-14F)) return round_off(size - kRebias, 13);
    if (size < bits_of(0x1p-25F)) return 0;
    return round_off((size & 0x7FFFFF) | 0x800000, 126 - (size >> 23));
  }
#ifdef FERRY_AVX2
  FERRY_AVX2 static __m256 load(const std::byte* in) {
    return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(in)));
  }
  FERRY_AVX2 static void store(std::byte* out, __m256 values) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(out), _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }
#endif
};

/// All NaNs narrow to one.
template <std::uint16_t NaN>
struct BFloat16 {
  using Item = std::uint16_t;
  static float widen(Item item) { return float_of(std::uint32_t{item} << 16); }
  static Item narrow(float value) {
    return (bits_of(value) & ~kSign) > kInfinity ? NaN : static_cast<Item>(round_off(bits_of(value), 16));
  }
#ifdef FERRY_AVX2
  FERRY_AVX2 static __m256 load(const std::byte* in) {
    const __m256i items = _mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(in)));
    return _mm256_castsi256_ps(_mm256_slli_epi32(items, 16));
  }
  FERRY_AVX2 static void store(std::byte* out, __m256 values) {
    const __m256i bits = _mm256_castps_si256(values);
    const __m256i odd = _mm256_srli_epi32(bits, 16) & _mm256_set1_epi32(1);
    const __m256i bias = _mm256_add_epi32(odd, _mm256_set1_epi32(0x7FFF));
    const __m256i rounded = _mm256_srli_epi32(_mm256_add_epi32(bits, bias), 16);
    const __m256i is_nan = _mm256_castps_si256(_mm256_cmp_ps(values, values, _CMP_UNORD_Q));
    const __m256i items = _mm256_blendv_epi8(rounded, _mm256_set1_epi32(NaN), is_nan);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(out),
                     _mm_packus_epi32(_mm256_castsi256_si128(items), _mm256_extracti128_si256(items, 1)));
  }
#endif
};

template <typename From, typename To>
struct Portable {
  static void run(const std::byte* in, std::byte* out, std::size_t count) {
    for (std::size_t i = 0; i < count; ++i) {
      typename From::Item item{};
      std::memcpy(&item, in + i * sizeof item, sizeof item);
      const typename To::Item result = To::narrow(From::widen(item));
      std::memcpy(out + i * sizeof result, &result, sizeof result);
    }
  }
};

#ifdef FERRY_AVX2
template <typename From, typename To>
struct Avx2 {
  FERRY_AVX2 static void run(const std::byte* in, std::byte* out, std::size_t count) {
    for (; count >= 8; count -= 8) {
      To::store(out, From::load(in));
      in += 8 * sizeof(typename From::Item);
      out += 8 * sizeof(typename To::Item);
    }
    Portable<From, To>::run(in, out, count);
  }
};

bool has_avx2_and_f16c() {
  unsigned unused = 0;
  unsigned features = 0;
  return __builtin_cpu_supports("avx2") && __get_cpuid(1, &unused, &unused, &features, &unused) != 0 &&
         (features & bit_F16C) != 0;
}
#endif

template <template <typename, typename> class Loop, typename From>
CastKernel choose(DType to) {
  switch (to) {
    case DType::float64: return Loop<From, Float64>::run;
    case DType::float32: return Loop<From, Float32>::run;
    case DType::float16: return Loop<From, Float16>::run;
    default: return Loop<From, BFloat16<std::is_same_v<From, Float16> ? 0x7FC0 : 0xFFFF>>::run;
  }
}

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

}  // namespace

CastKernel portable_cast(DType from, DType to) { return choose<Portable>(from, to); }

CastKernel fastest_cast(DType from, DType to) {
#ifdef FERRY_AVX2
  static const bool vectors = has_avx2_and_f16c();
  if (vectors) return choose<Avx2>(from, to);
#endif
  return portable_cast(from, to);
}

}  // namespace ferry::detail
