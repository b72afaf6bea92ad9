// Pickle protocol 2 stores bytes as UTF-8 text with one code point for each byte. These sources convert
// between the two in bounded memory. Each reads its input once when it is made, to learn its size.
#pragma once

#include "io/source.h"

namespace ferry::detail {

[[nodiscard]] SourcePtr bytes_as_text(SourcePtr bytes);

/// Throws ErrorKind::damaged if `utf8` holds anything but code points up to U+00FF.
[[nodiscard]] SourcePtr text_as_bytes(SourcePtr utf8);

}  // namespace ferry::detail
