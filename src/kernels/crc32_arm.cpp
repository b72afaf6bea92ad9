// CRC-32 on 64-bit Arm, whose CRC instructions compute exactly the checksum of zip.
//
// Each of those has to wait for the one before it. So where the processor also multiplies polynomials, long
// input goes through the folding of crc32_folding.h, in eight independent lanes.
#include "kernels/crc32_kernels.h"

#if defined(__aarch64__)

#include <arm_acle.h>
#include <arm_neon.h>

#include <array>
#include <cstring>

#include "kernels/crc32_folding.h"
#include "os/os.h"

#define FERRY_PMULL [[gnu::target("+crc+crypto")]]

namespace ferry::detail {
namespace {

using Bytes = std::span<const std::byte>;

[[gnu::target("+crc")]] std::uint32_t update_crc32(std::uint32_t crc, Bytes bytes) {
  crc = ~crc;
  for (; bytes.size() >= 8; bytes = bytes.subspan(8)) {
    std::uint64_t word = 0;
    std::memcpy(&word, bytes.data(), sizeof word);
    crc = __crc32d(crc, word);
  }
  for (const std::byte byte : bytes) crc = __crc32b(crc, static_cast<std::uint8_t>(byte));
  return ~crc;
}

uint64x2_t load16(Bytes bytes, std::size_t at) {
  return vreinterpretq_u64_u8(vld1q_u8(reinterpret_cast<const std::uint8_t*>(bytes.data() + at)));
}

/// Moves `lane` on by `Distance` bytes, and adds it to the lane that is there.
template <std::uint64_t Distance>
FERRY_PMULL uint64x2_t fold(uint64x2_t lane, uint64x2_t onto) {
  const poly64x2_t by =
      vreinterpretq_p64_s64(int64x2_t{crc_folding::kLowFactor<Distance>, crc_folding::kHighFactor<Distance>});
  const poly64x2_t halves = vreinterpretq_p64_u64(lane);
  const poly128_t low = vmull_p64(vgetq_lane_p64(halves, 0), vgetq_lane_p64(by, 0));
  return vreinterpretq_u64_p128(low) ^ vreinterpretq_u64_p128(vmull_high_p64(halves, by)) ^ onto;
}

FERRY_PMULL std::uint32_t update_pmull(std::uint32_t crc, Bytes bytes) {
  constexpr std::size_t kLanes = 8;
  constexpr std::size_t kRound = 16 * kLanes;
  if (bytes.size() < 2 * kRound) return update_crc32(crc, bytes);
  std::array<uint64x2_t, kLanes> lanes{};
  for (std::size_t i = 0; i < kLanes; ++i) lanes[i] = load16(bytes, 16 * i);
  lanes[0] ^= uint64x2_t{~crc, 0};
  for (bytes = bytes.subspan(kRound); bytes.size() >= kRound; bytes = bytes.subspan(kRound)) {
#pragma GCC unroll 8
    for (std::size_t i = 0; i < kLanes; ++i) lanes[i] = fold<kRound>(lanes[i], load16(bytes, 16 * i));
  }
  uint64x2_t last = lanes[0];
  for (std::size_t i = 1; i < kLanes; ++i) last = fold<16>(last, lanes[i]);
  // The seed is in the lane already, so this starts from zero.
  return update_crc32(~__crc32d(__crc32d(0, last[0]), last[1]), bytes);
}

}  // namespace

std::vector<CrcKernel> tuned_crc_kernels() {
  const os::ArmFeatures has = os::arm_features();
  std::vector<CrcKernel> kernels;
  if (has.crc32 && has.pmull) kernels.push_back({"pmull", update_pmull});
  if (has.crc32) kernels.push_back({"crc32", update_crc32});
  return kernels;
}

}  // namespace ferry::detail

#endif
