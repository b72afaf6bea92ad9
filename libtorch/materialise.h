// Builds a document's values for LibTorch. No class is ever run: an object becomes a dict of its parts.
#pragma once

#include <vector>

#include "graph/document.h"
#include "tensorferry/torch/value.h"

namespace ferry::detail {

/// `saved` are the file's devices, which errors name.
[[nodiscard]] Value materialise(const Document& document, const std::vector<Device>& saved);

}  // namespace ferry::detail
