// Writes a layout whose large blobs share their disk blocks with the input, on a file system with reflinks.
//
// Only whole blocks can be shared, so a blob has to start at the same place within a block in both files. Its
// middle is then cloned without being read, and it keeps the checksum that the input recorded. Damage in it
// is therefore copied unnoticed, but shows whenever the output is read.
#pragma once

#include <cstdint>
#include <optional>

#include "io/transfer/write_layout.h"

namespace ferry::detail {

/// If a blob is worth cloning, returns where in a block its data has to start. This may read its header.
[[nodiscard]] std::optional<std::uint64_t> block_offset_for_cloning(const Blob& blob);

/// Does what write_layout() does, and sets `cloned` to the number of bytes that were not copied.
[[nodiscard]] std::optional<BlobDamage> write_layout_with_reflinks(const Layout& layout, Sink& sink,
                                                                   const Progress& progress,
                                                                   std::uint64_t& cloned);

}  // namespace ferry::detail
