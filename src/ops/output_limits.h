// Says when an output is one that tensorferry would refuse to read.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "formats/formats.h"

namespace ferry::detail {

/// Returns a warning if the output is beyond a limit of the reader. It is no error, because PyTorch can open
/// the file, and refusing to write it would lose the caller's checkpoint. `compressed_size` is 0 unless the
/// output was compressed.
[[nodiscard]] std::optional<std::string> warning_of_limits(const Document& document, const OutputPlan& plan,
                                                           OutputFormat format,
                                                           std::uint64_t compressed_size);

}  // namespace ferry::detail
