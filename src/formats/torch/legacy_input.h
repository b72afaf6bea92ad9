// Reads the legacy format, which torch.save wrote before PyTorch 1.6 and which PyTorch still embeds in plain
// pickles. It is five pickles (a magic number, a version, system information, the object and the storages'
// keys), followed by each storage's data.
#pragma once

#include <string_view>

#include "graph/document.h"

namespace ferry::detail {

inline constexpr std::string_view kLegacyMagic = "\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
inline constexpr std::int64_t kLegacyVersion = 1001;

[[nodiscard]] bool looks_like_legacy(std::string_view head);
void read_torch_legacy(const SourcePtr& source, Document& document);

/// Reads a legacy file that is embedded in `document`, and returns its root.
[[nodiscard]] NodeId read_embedded_legacy(const SourcePtr& source, Document& document);

}  // namespace ferry::detail
