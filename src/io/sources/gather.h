// Bytes collected from strided views of another blob, without holding that blob in memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "io/blob.h"

namespace ferry::detail {

/// A strided view of the input, to be laid out row-major in the output.
struct GatherPiece {
  std::uint64_t out_offset = 0;  ///< In bytes.
  std::uint64_t in_offset = 0;   ///< In bytes, after the input's filter.
  std::size_t item_size = 1;     ///< A power of two, at most 16.
  std::vector<std::int64_t> shape{};
  std::vector<std::int64_t> strides{};  ///< In items, none negative.
};

/// A source of `size` bytes: the pieces, which are in order and disjoint and lie within `input`, with
/// zeros between them. `input` may still be framed. Its checksum is not checked, since only parts are read.
[[nodiscard]] SourcePtr gather_source(Blob input, const std::vector<GatherPiece>& pieces, std::uint64_t size);

}  // namespace ferry::detail
