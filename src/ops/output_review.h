// Warns of an output that is not what its name, its place or its input would lead someone to expect.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "graph/document.h"
#include "tensorferry/checkpoint.h"

namespace ferry::detail {

/// `saved` describes the output, and `options` what the caller asked for.
[[nodiscard]] std::vector<std::string> review_output(const Document& document, const SaveOptions& options,
                                                     const SaveReport& saved, Compression compression);

}  // namespace ferry::detail
