// Reads a row-major array whose rectangular parts ("boxes") are stored separately, with none held in memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "io/blob.h"

namespace ferry::detail {

struct ArrayBox {
  std::vector<std::int64_t> offsets;
  std::vector<std::int64_t> sizes;
  Blob values{};  ///< The box's elements, in row-major order.
  Blob whole{};   ///< The record that contains `values`, with its checksum.
};

/// Returns true if the boxes, none of which is empty, lie within `shape` and cover each of its elements once.
[[nodiscard]] bool tiles(const std::vector<std::int64_t>& shape, const std::vector<ArrayBox>& boxes);

/// The boxes must tile `shape`, which must have at least one dimension. Each box is verified when it is first
/// read: see Source::verifies().
[[nodiscard]] SourcePtr assembly_source(std::string name, std::vector<std::int64_t> shape,
                                        std::size_t item_size, std::vector<ArrayBox> boxes);

}  // namespace ferry::detail
