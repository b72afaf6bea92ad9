// The edit that cuts storages down to what their views use.
#pragma once

#include "graph/document.h"
#include "tensorferry/edits.h"

namespace ferry::detail {

/// Tensors that shared a storage still do, and those that overlapped still overlap in the same way.
void compact_storages(Document& document, EditReport& report);

}  // namespace ferry::detail
