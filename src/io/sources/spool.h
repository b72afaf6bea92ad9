// Random access to data that comes only in order, by way of an unnamed temporary file.
#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <string>

#include "io/source.h"

namespace ferry::detail {

/// Copies a stream to disk. `next` fills the front of its argument and returns how much, or 0 at the end.
[[nodiscard]] SourcePtr spool(std::string name, const std::function<std::size_t(std::span<std::byte>)>& next);

/// Keeps the cost of reading a sequential source linear, in whatever order it is read: once going back
/// has wasted a few passes, the source is spooled. Any other source is returned as it is.
[[nodiscard]] SourcePtr limit_rewinds(SourcePtr source);

}  // namespace ferry::detail
