// Decides which neighbouring tensors cross the bus to or from a device in one copy.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "io/buffer.h"

namespace ferry::detail {

/// Returns how many of the first `parts` make the next transfer. Each part has a `size` in bytes.
template <typename Part>
[[nodiscard]] std::size_t parts_in_next_transfer(std::span<const Part> parts) {
  // Sending more than this takes as long as starting a copy, so sharing would gain little.
  constexpr std::uint64_t kLargestPart = 64 * kKiB;
  // A shared transfer borrows device memory, so it is small, and is made only if it saves many copies.
  constexpr std::uint64_t kLargestTransfer = 2 * kMiB;
  constexpr std::size_t kFewestParts = 32;

  std::size_t count = 0;
  std::uint64_t total = 0;
  for (const Part& part : parts) {
    const auto size = static_cast<std::uint64_t>(part.size);
    total += round_up(size, 64);
    if (size > kLargestPart || total > kLargestTransfer) break;
    ++count;
  }
  return count < kFewestParts ? 1 : count;
}

}  // namespace ferry::detail
