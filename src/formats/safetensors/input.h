// Reads safetensors: the size of a JSON header, the header, then the tensors' bytes with no gaps.
#pragma once

#include <string_view>

#include "graph/document.h"

namespace ferry::detail {

/// The metadata key under which tied tensors are recorded: see docs/formats.md.
inline constexpr std::string_view kTiesKey = "tensorferry.ties";

[[nodiscard]] bool looks_like_safetensors(std::string_view head);
void read_safetensors(const SourcePtr& source, Document& document);

}  // namespace ferry::detail
