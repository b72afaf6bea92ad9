#include "kernels/sha256.h"

#include <algorithm>
#include <bit>

namespace ferry::detail {
namespace {

/// These are the first 32 fractional bits of the cube roots of the first 64 primes.
constexpr std::array<std::uint32_t, 64> kRoundConstants{
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2};

}  // namespace

void Sha256::compress(std::span<const std::byte> block) {
  using std::rotr;
  std::array<std::uint32_t, 64> words{};
  for (std::size_t i = 0; i < kBlockBytes; ++i)
    words[i / 4] = words[i / 4] << 8U | std::to_integer<std::uint32_t>(block[i]);
  for (std::size_t i = 16; i < words.size(); ++i) {
    const std::uint32_t older = words[i - 15];
    const std::uint32_t newer = words[i - 2];
    words[i] = words[i - 16] + (rotr(older, 7) ^ rotr(older, 18) ^ (older >> 3U)) + words[i - 7] +
               (rotr(newer, 17) ^ rotr(newer, 19) ^ (newer >> 10U));
  }
  auto [a, b, c, d, e, f, g, h] = state_;
  for (std::size_t i = 0; i < words.size(); ++i) {
    const std::uint32_t choice = (e & f) ^ (~e & g);
    const std::uint32_t majority = (a & b) ^ (a & c) ^ (b & c);
    const std::uint32_t sum =
        h + (rotr(e, 6) ^ rotr(e, 11) ^ rotr(e, 25)) + choice + kRoundConstants[i] + words[i];
    h = g;
    g = f;
    f = e;
    e = d + sum;
    d = c;
    c = b;
    b = a;
    a = sum + (rotr(a, 2) ^ rotr(a, 13) ^ rotr(a, 22)) + majority;
  }
  const std::array mixed{a, b, c, d, e, f, g, h};
  for (std::size_t i = 0; i < state_.size(); ++i) state_[i] += mixed[i];
}

void Sha256::update(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const std::size_t filled = size_ % kBlockBytes;
    const std::span<const std::byte> part = bytes.first(std::min(bytes.size(), kBlockBytes - filled));
    std::ranges::copy(part, &unfinished_block_[filled]);
    if (filled + part.size() == kBlockBytes) compress(unfinished_block_);
    size_ += part.size();
    bytes = bytes.subspan(part.size());
  }
}

std::array<std::uint8_t, 32> Sha256::digest() const {
  // The padding is a set bit, zeros, and the message's size in bits as the last eight bytes of a block.
  Sha256 padded = *this;
  padded.update(std::array{std::byte{0x80}});
  while (padded.size_ % kBlockBytes != kBlockBytes - 8) padded.update(std::array{std::byte{0}});
  for (int shift = 56; shift >= 0; shift -= 8)
    padded.update(std::array{static_cast<std::byte>(size_ * 8 >> shift)});
  std::array<std::uint8_t, 32> out{};
  for (std::size_t i = 0; i < out.size(); ++i)
    out[i] = static_cast<std::uint8_t>(padded.state_[i / 4] >> (24 - i % 4 * 8));
  return out;
}

}  // namespace ferry::detail
