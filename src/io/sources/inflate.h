// Deflated data as a Source.
#pragma once

#include <cstdint>

#include "io/blob.h"

namespace ferry::detail {

/// Returns a sequential source that inflates the raw deflate stream in `compressed`, which may still be
/// framed, to `size` bytes. It holds a decoder only from the read of its first byte to that of its last. A
/// stream that is invalid or has another size throws ErrorKind::damaged.
[[nodiscard]] SourcePtr inflate_source(Blob compressed, std::uint64_t size);

}  // namespace ferry::detail
