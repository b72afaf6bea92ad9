// Recognises the calls with which PyTorch pickles tensors, and replaces them by tensor nodes.
#pragma once

#include "formats/torch/persistent_ids.h"
#include "graph/document.h"

namespace ferry::detail {

/// Works on the nodes from `first` on, once their storages have blobs. Checks that every view fits its
/// storage.
void lift_tensors(Document& document, NodeId first, const StorageViews& views = {});

}  // namespace ferry::detail
