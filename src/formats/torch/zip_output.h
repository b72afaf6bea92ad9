// Plans the zip file that torch.save would write.
#pragma once

#include "formats/formats.h"

namespace ferry::detail {

[[nodiscard]] OutputPlan plan_torch_zip(const Document& document, Reflinks reflinks = Reflinks::no);

}  // namespace ferry::detail
