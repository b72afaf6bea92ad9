// The CRC-32 of zip and zlib, on the processor's own instructions where it has them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace ferry::detail {

/// Extends the checksum `crc` over `bytes`. The checksum of no bytes is 0.
[[nodiscard]] std::uint32_t crc32(std::uint32_t crc, std::span<const std::byte> bytes);

/// Returns the checksum of A followed by B, given that of each and the size of B.
[[nodiscard]] std::uint32_t combine_crcs(std::uint32_t a, std::uint32_t b, std::uint64_t b_size);

}  // namespace ferry::detail
