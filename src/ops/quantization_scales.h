// Recognises the floats that quantization libraries store beside their packed weights.
#pragma once

#include <vector>

#include "graph/outline.h"

namespace ferry::detail {

/// Returns the entries of the tensors that seem to be scales, offsets or code books. A file does not say so,
/// so they are told by their names, and by the low-precision tensors of the same module.
[[nodiscard]] std::vector<EntryId> find_quantization_scales(const Outline& outline);

}  // namespace ferry::detail
