// Streams a Layout to a Sink in parallel and in bounded memory.
#pragma once

#include <optional>

#include "io/layout.h"
#include "io/sink.h"
#include "io/transfer/read_blobs.h"
#include "tensorferry/progress.h"

namespace ferry::detail {

/// Checks each blob that has a checksum, and stops at the first damaged one, which it returns. Blobs may
/// still be framed. Other failures throw. The caller commits the sink.
[[nodiscard]] std::optional<BlobDamage> write_layout(const Layout& layout, Sink& sink,
                                                     const Progress& progress = {});

}  // namespace ferry::detail
