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

/// Those that this processor can run, fastest first.
[[nodiscard]] std::vector<CrcKernel> crc_kernels();

}  // namespace ferry::detail
