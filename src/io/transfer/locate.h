// Finds where blobs' data starts, without giving up at the first bad header.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "io/blob.h"
#include "io/transfer/read_blobs.h"

namespace ferry::detail {

struct Locations {
  std::vector<std::uint64_t> offsets;  ///< Where each undamaged blob's data starts in its source.
  std::vector<BlobDamage> damage;      ///< The damaged blobs, in order.
};

/// Says whether a header is read even if the blob has a `known_distance`, so that damage to it is found.
enum class Headers : std::uint8_t { unless_known, always };

/// `progress` is called with 0 of `total`, only to give it the chance to cancel.
[[nodiscard]] Locations find_data(std::span<const Blob> blobs, const Progress& progress = {},
                                  std::uint64_t total = 0, Headers which = Headers::unless_known);

}  // namespace ferry::detail
