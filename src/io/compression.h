// Reads and writes whole files that are compressed, as gzip and joblib do it.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>

#include "io/sink.h"
#include "io/source.h"

namespace ferry::detail {

enum class Compression : std::uint8_t { none, gzip, zlib };

/// Tells the compression from a file's first bytes.
[[nodiscard]] Compression compression_of(std::string_view head);

/// Decompresses `source` to a temporary file, and verifies its checksum. `check_start` gets the first block,
/// and may throw to spare the rest of the work.
[[nodiscard]] SourcePtr decompress(const Source& source,
                                   const std::function<void(std::string_view)>& check_start);

/// Returns a sink that compresses into `output`, and counts its bytes in `size`, which has to outlive it.
[[nodiscard]] std::unique_ptr<Sink> compressing_sink(std::unique_ptr<Sink> output, Compression compression,
                                                     std::uint64_t& size);

}  // namespace ferry::detail
