// Reads what torch.save wrote before PyTorch 1.6, and still writes within plain pickles: five pickles (a
// magic number, a version, system facts, the object, the storages' keys), then each storage's data.
#pragma once

#include <string_view>

#include "graph/document.h"

namespace ferry::detail {

[[nodiscard]] bool looks_like_legacy(std::string_view head);
void read_torch_legacy(const SourcePtr& source, Document& document);

/// Reads a legacy file that is embedded in `document`, and returns its root.
[[nodiscard]] NodeId read_embedded_legacy(const SourcePtr& source, Document& document);

}  // namespace ferry::detail
