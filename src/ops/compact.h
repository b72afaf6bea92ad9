// Implements the `compact` edit, which shrinks storages to the bytes that their views use.
#pragma once

#include <cstdint>
#include <map>

#include "graph/document.h"
#include "tensorferry/edits.h"

namespace ferry::detail {

/// Tensors that shared a storage still do, and those that overlapped still overlap in the same way.
void compact_storages(Document& document, EditReport& report);

/// Returns a dense or quantized tensor as a view of a new storage, which holds only the bytes that it needs.
[[nodiscard]] Tensor with_own_storage(Document& document, NodeId view);

/// Returns the storage sizes that compact_storages() would leave. A storage that is not in the result cannot
/// shrink.
[[nodiscard]] std::map<StorageId, std::uint64_t> compacted_sizes(const Document& document);

}  // namespace ferry::detail
