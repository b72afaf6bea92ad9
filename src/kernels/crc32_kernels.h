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

/// Returns the kernels for this kind of processor that this one can run, fastest first. It exists for x86-64
/// and for 64-bit Arm.
[[nodiscard]] std::vector<CrcKernel> tuned_crc_kernels();

}  // namespace ferry::detail
