// Deflated data as a Source.
#pragma once

#include <cstdint>

#include "io/blob.h"

namespace ferry::detail {

/// A sequential source of the `size` bytes that the raw deflate stream in `compressed` (which may still be
/// framed) stands for. It holds a decoder only between its first and its last byte. A stream that is
/// invalid or of another size is ErrorKind::damaged.
[[nodiscard]] SourcePtr inflate_source(Blob compressed, std::uint64_t size);

}  // namespace ferry::detail
