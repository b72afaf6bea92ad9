// Recognises the calls with which PyTorch pickles tensors, and replaces them by tensor nodes. This step is
// called lifting.
#pragma once

#include "formats/torch/persistent_ids.h"
#include "graph/document.h"

namespace ferry::detail {

/// Lifts the nodes from `first` on, whose storages must already have blobs. Checks that every view fits in
/// its storage.
void lift_tensors(Document& document, NodeId first, const StorageViews& views = {});

}  // namespace ferry::detail
