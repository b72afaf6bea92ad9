// Reads a safetensors file, which is the size of a JSON header, the header, and then the tensors' bytes with
// no gaps.
#pragma once

#include <string_view>

#include "graph/document.h"

namespace ferry::detail {

/// Tied tensors are recorded under this metadata key. See docs/formats.md.
inline constexpr std::string_view kTiesKey = "tensorferry.ties";

[[nodiscard]] bool looks_like_safetensors(std::string_view head);
void read_safetensors(const SourcePtr& source, Document& document);

}  // namespace ferry::detail
