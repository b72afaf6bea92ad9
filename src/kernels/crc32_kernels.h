// The interchangeable implementations behind crc32().
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

namespace ferry::detail {

struct CrcKernel {
  std::string_view name;
  std::uint32_t (*update)(std::uint32_t crc, std::span<const std::byte> bytes);
};

/// Returns the kernels that this processor can run, fastest first.
[[nodiscard]] std::vector<CrcKernel> crc_kernels();

/// The portable kernel, which the others also use for short input.
[[nodiscard]] std::uint32_t crc32_zlib(std::uint32_t crc, std::span<const std::byte> bytes);

#if defined(__x86_64__)
/// Returns the x86 kernels that this processor can run, fastest first.
[[nodiscard]] std::vector<CrcKernel> x86_crc_kernels();
#endif

}  // namespace ferry::detail
