// Applies the rules of `ferry check` to files.
#pragma once

#include <filesystem>

#include "graph/document.h"
#include "tensorferry/check.h"

namespace ferry::detail {

/// Checks one checkpoint. With `as_it_would_be_saved`, the document differs from the file that it came from.
[[nodiscard]] CheckReport::File check_document(const Document& document, const CheckOptions& options,
                                               bool as_it_would_be_saved = false);

[[nodiscard]] CheckReport check_path(const std::filesystem::path& path, const CheckOptions& options);

}  // namespace ferry::detail
