// The edit that changes the dtype of floats.
#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "graph/outline.h"

namespace ferry::detail {

/// Throws ErrorKind::argument unless floats can be cast to `dtype`.
void require_castable(DType dtype);

/// Maps the tensors that change to their new dtypes.
using CastTargets = std::unordered_map<NodeId, DType>;

/// Gives the tensors their dtypes. The values are converted later, as they are read. Returns the number of
/// storages that some of their views have left, since not all were cast alike.
std::size_t cast_floats(Document& document, const CastTargets& targets);

/// Returns a warning if a cast has turned finite values into infinities. Call it after the data has been
/// read.
[[nodiscard]] std::vector<std::string> overflow_warnings(const Document& document);

}  // namespace ferry::detail
