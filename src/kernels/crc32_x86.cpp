// CRC-32 on x86, by the folding of crc32_folding.h. The last 16 bytes and any shorter tail are left to zlib.
#include "kernels/crc32_kernels.h"

#if defined(__x86_64__)

#include <immintrin.h>

#include <array>

#include "kernels/crc32_folding.h"

namespace ferry::detail {
namespace {

using Bytes = std::span<const std::byte>;

template <std::uint64_t Distance>
__m128i factors() {
  return _mm_set_epi64x(crc_folding::kHighFactor<Distance>, crc_folding::kLowFactor<Distance>);
}

__m128i load16(Bytes bytes, std::size_t at) {
  return _mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes.data() + at));
}

[[gnu::target("avx2")]] __m256i load32(Bytes bytes, std::size_t at) {
  return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(bytes.data() + at));
}

[[gnu::target("pclmul")]] __m128i fold(__m128i lane, __m128i by, __m128i onto) {
  return _mm_clmulepi64_si128(lane, by, 0x00) ^ _mm_clmulepi64_si128(lane, by, 0x11) ^ onto;
}

[[gnu::target("avx2,vpclmulqdq")]] __m256i fold(__m256i lanes, __m256i by, __m256i onto) {
  return _mm256_clmulepi64_epi128(lanes, by, 0x00) ^ _mm256_clmulepi64_epi128(lanes, by, 0x11) ^ onto;
}

__m128i seed(std::uint32_t crc) { return _mm_cvtsi32_si128(static_cast<int>(~crc)); }

[[gnu::target("pclmul")]] std::uint32_t finish(__m128i lane, Bytes rest) {
  for (; rest.size() >= 16; rest = rest.subspan(16)) lane = fold(lane, factors<16>(), load16(rest, 0));
  std::array<std::byte, 16> last{};
  _mm_storeu_si128(reinterpret_cast<__m128i*>(last.data()), lane);
  // The seed is in the lane already, and zlib inverts its argument, so this starts from zero.
  return crc32_zlib(crc32_zlib(~std::uint32_t{0}, last), rest);
}

[[gnu::target("pclmul")]] std::uint32_t update_pclmul(std::uint32_t crc, Bytes bytes) {
  if (bytes.size() < 64) return crc32_zlib(crc, bytes);
  // Four independent lanes hide the latency of the multiplier.
  __m128i a = load16(bytes, 0) ^ seed(crc);
  __m128i b = load16(bytes, 16);
  __m128i c = load16(bytes, 32);
  __m128i d = load16(bytes, 48);
  const __m128i round = factors<64>();
  for (bytes = bytes.subspan(64); bytes.size() >= 64; bytes = bytes.subspan(64)) {
    a = fold(a, round, load16(bytes, 0));
    b = fold(b, round, load16(bytes, 16));
    c = fold(c, round, load16(bytes, 32));
    d = fold(d, round, load16(bytes, 48));
  }
  const __m128i next = factors<16>();
  return finish(fold(fold(fold(a, next, b), next, c), next, d), bytes);
}

[[gnu::target("avx2,pclmul,vpclmulqdq")]] std::uint32_t update_vpclmul(std::uint32_t crc, Bytes bytes) {
  if (bytes.size() < 128) return update_pclmul(crc, bytes);
  __m256i a = load32(bytes, 0) ^ _mm256_set_m128i(_mm_setzero_si128(), seed(crc));
  __m256i b = load32(bytes, 32);
  __m256i c = load32(bytes, 64);
  __m256i d = load32(bytes, 96);
  const __m256i round = _mm256_broadcastsi128_si256(factors<128>());
  for (bytes = bytes.subspan(128); bytes.size() >= 128; bytes = bytes.subspan(128)) {
    a = fold(a, round, load32(bytes, 0));
    b = fold(b, round, load32(bytes, 32));
    c = fold(c, round, load32(bytes, 64));
    d = fold(d, round, load32(bytes, 96));
  }
  const __m256i next = _mm256_broadcastsi128_si256(factors<32>());
  const __m256i pair = fold(fold(fold(a, next, b), next, c), next, d);
  const __m128i lane = fold(_mm256_castsi256_si128(pair), factors<16>(), _mm256_extracti128_si256(pair, 1));
  _mm256_zeroupper();
  return finish(lane, bytes);
}

#define FERRY_AVX512 [[gnu::target("avx512f,avx2,pclmul,vpclmulqdq")]]

FERRY_AVX512 __m512i load64(Bytes bytes, std::size_t at) { return _mm512_loadu_si512(bytes.data() + at); }

FERRY_AVX512 __m512i fold(__m512i lanes, __m512i by, __m512i onto) {
  return _mm512_clmulepi64_epi128(lanes, by, 0x00) ^ _mm512_clmulepi64_epi128(lanes, by, 0x11) ^ onto;
}

/// The masked form is used because GCC 12 warns about the plain one's own code.
FERRY_AVX512 __m512i repeated(__m128i lane) { return _mm512_maskz_broadcast_i32x4(0xFFFF, lane); }

FERRY_AVX512 std::uint32_t update_avx512(std::uint32_t crc, Bytes bytes) {
  if (bytes.size() < 1024) return update_vpclmul(crc, bytes);
  __m512i a = load64(bytes, 0) ^ _mm512_maskz_broadcast_i32x4(0xF, seed(crc));
  __m512i b = load64(bytes, 64);
  __m512i c = load64(bytes, 128);
  __m512i d = load64(bytes, 192);
  const __m512i round = repeated(factors<256>());
  for (bytes = bytes.subspan(256); bytes.size() >= 256; bytes = bytes.subspan(256)) {
    a = fold(a, round, load64(bytes, 0));
    b = fold(b, round, load64(bytes, 64));
    c = fold(c, round, load64(bytes, 128));
    d = fold(d, round, load64(bytes, 192));
  }
  const __m512i next = repeated(factors<64>());
  std::array<std::byte, 64> last{};
  _mm512_storeu_si512(last.data(), fold(fold(fold(a, next, b), next, c), next, d));
  _mm256_zeroupper();
  // As in finish(), the seed is in those bytes already.
  return update_pclmul(update_pclmul(~std::uint32_t{0}, last), bytes);
}

}  // namespace

std::vector<CrcKernel> tuned_crc_kernels() {
  std::vector<CrcKernel> kernels;
  if (!__builtin_cpu_supports("pclmul")) return kernels;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("vpclmulqdq")) {
    if (__builtin_cpu_supports("avx512f")) kernels.push_back({"avx512", update_avx512});
    kernels.push_back({"vpclmulqdq", update_vpclmul});
  }
  kernels.push_back({"pclmulqdq", update_pclmul});
  return kernels;
}

}  // namespace ferry::detail

#endif
