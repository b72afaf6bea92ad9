// Reads many blobs in parallel, checking each against its checksum while its bytes are still in cache.
#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "io/blob.h"
#include "tensorferry/progress.h"

namespace ferry::detail {

/// A blob whose bytes are wrong or cannot be decoded.
struct BlobDamage {
  std::size_t blob;   ///< The blob's index.
  std::string cause;  ///< A clause without the file's name: "its checksum is 1a2b3c4d, not the recorded ...".
};

/// Is shown `bytes`, which lie at `offset` in a blob after its filter, while they are in cache. Threads call
/// it concurrently, with whole elements.
using BlobObserver =
    std::function<void(std::size_t blob, std::uint64_t offset, std::span<const std::byte> bytes)>;

/// One thread observes all that starts within an aligned range of this size, and does so in order.
inline constexpr std::uint64_t kObservedInOrder = 2U << 20U;

struct ReadOptions {
  bool verify = true;
  Progress progress{};
  /// Any thread calls this just before it fills a range of a destination. See HostArena::prepare.
  std::function<void(std::span<std::byte>)> prepare{};
  /// If this is not empty, it receives the CRC-32 of each blob's stored bytes.
  std::span<std::uint32_t> checksums{};
  BlobObserver observe{};  ///< This is called only if there are no destinations.
};

/// Reads `blobs[i]` to `destinations[i]`, which has room for its size(). With no destinations, reads only
/// to verify. Blobs may still be framed. Returns every damaged blob, in order; other failures throw.
[[nodiscard]] std::vector<BlobDamage> read_blobs(std::span<const Blob> blobs,
                                                 std::span<std::byte* const> destinations,
                                                 const ReadOptions& options = {});

}  // namespace ferry::detail
