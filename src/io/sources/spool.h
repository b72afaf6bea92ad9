// Spooling copies data that comes only in order to an unnamed temporary file, which allows random access.
#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <string>

#include "io/source.h"

namespace ferry::detail {

/// Copies a stream to disk. `next` fills the front of its argument and returns the number of bytes, or 0 at
/// the end.
[[nodiscard]] SourcePtr spool(std::string name, const std::function<std::size_t(std::span<std::byte>)>& next);

/// Copies a source to disk.
[[nodiscard]] SourcePtr spool(const Source& source);

/// Keeps the cost of reading a sequential source linear, in whatever order it is read: once rewinding has
/// cost a few extra passes, the source is spooled. Any other source is returned as it is.
[[nodiscard]] SourcePtr limit_rewinds(SourcePtr source);

}  // namespace ferry::detail
