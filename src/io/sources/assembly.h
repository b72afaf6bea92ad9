// A row-major array put together from boxes of it that are stored apart, without holding any in memory.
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
  Blob values{};  ///< Row-major.
  Blob whole{};   ///< What `values` is read from, with its checksum.
};

/// True if the boxes, none of which is empty, lie within `shape` and cover each of its elements once.
[[nodiscard]] bool tiles(const std::vector<std::int64_t>& shape, const std::vector<ArrayBox>& boxes);

/// The boxes tile `shape`, which has a dimension. Each is verified when it is first read: see
/// Source::verifies().
[[nodiscard]] SourcePtr assembly_source(std::string name, std::vector<std::int64_t> shape,
                                        std::size_t item_size, std::vector<ArrayBox> boxes);

}  // namespace ferry::detail
