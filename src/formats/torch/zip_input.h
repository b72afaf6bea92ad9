// Reads the zip files of torch.save, TorchScript and torch.export.save.
#pragma once

#include <string_view>

#include "graph/document.h"

namespace ferry::detail {

[[nodiscard]] bool looks_like_zip(std::string_view head);
void read_torch_zip(const SourcePtr& source, Document& document);

}  // namespace ferry::detail
