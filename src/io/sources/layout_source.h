// Reads a planned file without writing it, for a file that goes inside another.
#pragma once

#include <string>

#include "io/layout.h"

namespace ferry::detail {

/// Returns the bytes that `layout` describes. It does not verify the blobs. A blob that is copied unchanged
/// keeps its recorded checksum, so damage stays visible.
[[nodiscard]] SourcePtr layout_source(std::string name, Layout layout);

/// Returns those bytes in memory, and throws if a blob is damaged. Messages call the file `name`.
[[nodiscard]] std::string read_layout(std::string_view name, const Layout& layout);

}  // namespace ferry::detail
