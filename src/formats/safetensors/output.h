// Plans a safetensors file: a flat table of dense, contiguous tensors.
#pragma once

#include "formats/formats.h"

namespace ferry::detail {

[[nodiscard]] OutputPlan plan_safetensors(const Document& document);

}  // namespace ferry::detail
