// Recognises the distributed tensors that `torch.save` or `ferry.save` has pickled on one rank. Such a value
// has the shape of the whole tensor, but holds only that rank's shard.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "graph/document.h"

namespace ferry::detail {

/// Returns the paths of the DTensors and ShardedTensors of which the document holds only a part.
[[nodiscard]] std::vector<std::string> partial_tensors(const Document& document);

/// Throws ErrorKind::mismatch if the document holds only a part of some tensor, unless `own_rank` saved it.
void refuse_rank_parts(const Document& document, std::optional<std::int64_t> own_rank);

/// Turns each DTensor that the document holds whole, as it does a replicated one, into its local tensor.
void unwrap_whole_dtensors(Document& document);

}  // namespace ferry::detail
