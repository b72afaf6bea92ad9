// Compares values whose data is bytes in the pickle: numpy's arrays and scalars, and bytes themselves.
#pragma once

#include <vector>

#include "graph/numpy.h"
#include "ops/compare_values.h"

namespace ferry::detail {

/// Returns what as_numpy_value() does, but only if the data has the size that the value needs.
[[nodiscard]] std::optional<NumpyValue> comparable_numpy_value(const Document& document, NodeId node);

/// Returns the value's type and shape, as in "numpy float32 [2, 3]".
[[nodiscard]] std::string describe_numpy_value(const Graph& graph, const NumpyValue& value);

/// Returns the changes, without their paths. How a value was pickled or laid out in memory is no change.
/// A change of the kind `values` is always the last, and is there even if no element differs.
[[nodiscard]] std::vector<Change> compare_numpy_values(const Document& a, const NumpyValue& x,
                                                       const Document& b, const NumpyValue& y,
                                                       Tolerance tolerance);

[[nodiscard]] bool same_bytes(const Source& a, const Source& b);

}  // namespace ferry::detail
