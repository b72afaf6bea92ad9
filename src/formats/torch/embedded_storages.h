// Outside torch.save, a storage pickles as torch.storage._load_from_bytes(a whole legacy file).
#pragma once

#include <string_view>

#include "graph/document.h"

namespace ferry::detail {

inline constexpr std::string_view kLoadFromBytes = "torch.storage\n_load_from_bytes";

/// Replaces those calls, from node `first` on, by their storages. Extents are ranges of `pickle`.
void lift_embedded_storages(Document& document, NodeId first, const SourcePtr& pickle);

}  // namespace ferry::detail
