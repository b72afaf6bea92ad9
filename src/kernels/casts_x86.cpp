// Casts on x86, eight items at a time with AVX2 and F16C. They give the same bits as the scalar loop.
#include "kernels/cast_formats.h"

#if defined(__x86_64__)

#include <cpuid.h>
#include <immintrin.h>

#define FERRY_AVX2 [[gnu::target("avx2,f16c")]]

namespace ferry::detail::casts {
namespace {

/// Loads eight items of a format as float32, and stores eight float32 values in that format.
template <typename Format>
struct Vector;

template <>
struct Vector<Float64> {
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
};

template <>
struct Vector<Float64RoundedToOdd> {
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
};

template <>
struct Vector<Float32> {
  FERRY_AVX2 static __m256 load(const std::byte* in) {
    return _mm256_loadu_ps(reinterpret_cast<const float*>(in));
  }
  FERRY_AVX2 static void store(std::byte* out, __m256 values) {
    _mm256_storeu_ps(reinterpret_cast<float*>(out), values);
  }
};

template <>
struct Vector<Float16> {
  FERRY_AVX2 static __m256 load(const std::byte* in) {
    return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(in)));
  }
  FERRY_AVX2 static void store(std::byte* out, __m256 values) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(out), _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }
};

template <std::uint16_t NaN>
struct Vector<BFloat16<NaN>> {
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
};

template <typename From, typename To>
struct Avx2Loop {
  FERRY_AVX2 static void run(const std::byte* in, std::byte* out, std::size_t count) {
    for (; count >= 8; count -= 8) {
      Vector<To>::store(out, Vector<From>::load(in));
      in += 8 * sizeof(typename From::Item);
      out += 8 * sizeof(typename To::Item);
    }
    ScalarLoop<From, To>::run(in, out, count);
  }
};

bool has_avx2_and_f16c() {
  unsigned unused = 0;
  unsigned features = 0;
  return __builtin_cpu_supports("avx2") && __get_cpuid(1, &unused, &unused, &features, &unused) != 0 &&
         (features & bit_F16C) != 0;
}

}  // namespace

CastKernel tuned_cast(DType from, DType to) {
  static const bool supported = has_avx2_and_f16c();
  return supported ? choose<Avx2Loop>(from, to) : nullptr;
}

}  // namespace ferry::detail::casts

#endif
