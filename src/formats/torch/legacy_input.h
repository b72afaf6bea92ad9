// Reads the legacy format, which torch.save wrote before PyTorch 1.6 and which PyTorch still embeds in plain
// pickles. It is five pickles (a magic number, a version, system information, the object and the storages'
// keys), followed by each storage's data.
#pragma once

#include <string_view>

#include "graph/document.h"

namespace ferry::detail {

[[nodiscard]] bool looks_like_legacy(std::string_view head);
void read_torch_legacy(const SourcePtr& source, Document& document);

/// Reads a legacy file that is embedded in `document`, and returns its root.
[[nodiscard]] NodeId read_embedded_legacy(const SourcePtr& source, Document& document);

}  // namespace ferry::detail
