// Finds where blobs' data starts, without giving up at the first bad header.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "io/blob.h"
#include "io/transfer/read_blobs.h"

namespace ferry::detail {

struct Locations {
  std::vector<std::uint64_t> offsets;  ///< Of each sound blob's data, which lies within its source.
  std::vector<BlobDamage> damage;      ///< The other blobs, in order.
};

/// `progress` is told that nothing of `total` is done yet, which gives it the chance to cancel.
[[nodiscard]] Locations find_data(std::span<const Blob> blobs, const Progress& progress = {},
                                  std::uint64_t total = 0);

}  // namespace ferry::detail
