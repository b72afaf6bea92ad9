// SHA-256, as FIPS 180-4 defines it. The fingerprints of frozen weights are made with it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

namespace ferry::detail {

class Sha256 {
 public:
  /// Appends `bytes` to the message.
  void update(std::span<const std::byte> bytes);

  /// Returns the digest of the message so far.
  [[nodiscard]] std::array<std::uint8_t, 32> digest() const;

 private:
  static constexpr std::size_t kBlockBytes = 64;

  void compress(std::span<const std::byte> block);

  /// It starts as the first 32 fractional bits of the square roots of the first 8 primes.
  std::array<std::uint32_t, 8> state_{0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a,
                                      0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19};
  std::array<std::byte, kBlockBytes> unfinished_block_{};
  std::uint64_t size_ = 0;
};

}  // namespace ferry::detail
