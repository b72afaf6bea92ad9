#include "kernels/crc32.h"

#include <zlib.h>

#include <limits>

#include "kernels/crc32_kernels.h"

namespace ferry::detail {

std::uint32_t crc32_zlib(std::uint32_t crc, std::span<const std::byte> bytes) {
  if (bytes.empty()) return crc;  // zlib takes a null pointer as a request to start again.
  return static_cast<std::uint32_t>(crc32_z(crc, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size()));
}

std::vector<CrcKernel> crc_kernels() {
  std::vector<CrcKernel> kernels;
#if defined(__x86_64__) || defined(__aarch64__)
  kernels = tuned_crc_kernels();
#endif
  kernels.push_back({"zlib", crc32_zlib});
  return kernels;
}

std::uint32_t crc32(std::uint32_t crc, std::span<const std::byte> bytes) {
  static const auto update = crc_kernels().front().update;
  return update(crc, bytes);
}

std::uint32_t combine_crcs(std::uint32_t a, std::uint32_t b, std::uint64_t b_size) {
  // A checksum of 0 contributes nothing. That is the case for each record's first piece, which for a small
  // record is its only one. The shortcut matters because zlib 1.2.11 takes tens of microseconds a call.
  if (a == 0) return b;
  // zlib takes the size as a long, which has 32 bits on Windows. Combining with 0 shifts `a` part of the way.
  constexpr auto kLongest = static_cast<std::uint64_t>(std::numeric_limits<z_off_t>::max());
  for (; b_size > kLongest; b_size -= kLongest)
    a = static_cast<std::uint32_t>(::crc32_combine(a, 0, kLongest));
  return static_cast<std::uint32_t>(::crc32_combine(a, b, static_cast<z_off_t>(b_size)));
}

}  // namespace ferry::detail
