// Outside torch.save, a storage pickles as torch.storage._load_from_bytes(data), where `data` is a whole file
// in the legacy format.
#pragma once

#include <string_view>

#include "graph/document.h"

namespace ferry::detail {

inline constexpr std::string_view kLoadFromBytes = "torch.storage\n_load_from_bytes";

/// Replaces those calls, from node `first` on, by their storages. Kind::extent nodes are byte ranges of
/// `pickle`.
void lift_embedded_storages(Document& document, NodeId first, const SourcePtr& pickle);

}  // namespace ferry::detail
