// Gathers the bytes of strided views of a blob, without holding that blob in memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "io/blob.h"

namespace ferry::detail {

/// A strided view of the input, to be laid out row-major in the output.
struct GatherPiece {
  std::uint64_t out_offset = 0;  ///< The offset in the output, in bytes.
  std::uint64_t in_offset = 0;   ///< The offset in the filtered input, in bytes.
  std::size_t item_size = 1;     ///< It is a power of two, at most 16.
  std::vector<std::int64_t> shape{};
  std::vector<std::int64_t> strides{};  ///< They count items, and none is negative.
};

/// Returns a source of `size` bytes that holds the pieces, with zeros between them. The pieces must be in
/// order, must not overlap and must lie within `input`, which may still be framed. Its checksum is not
/// verified, since only parts of it are read.
[[nodiscard]] SourcePtr gather_source(Blob input, const std::vector<GatherPiece>& pieces, std::uint64_t size);

}  // namespace ferry::detail
