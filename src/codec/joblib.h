// joblib pickles a wrapper object in place of each numpy array, and puts the array's data right after it,
// between two opcodes. In a graph such an array is the ordinary call that numpy itself would have pickled.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "graph/graph.h"

namespace ferry::detail {

inline constexpr std::string_view kJoblibModule = "joblib.numpy_pickle";
inline constexpr std::string_view kJoblibWrapper = "NumpyArrayWrapper";

/// joblib pads an array's data to a multiple of this, so that it can be mapped.
inline constexpr std::uint8_t kJoblibAlignment = 16;

/// Holds what a wrapper says about its array.
struct JoblibArray {
  NodeId array_class;
  NodeId shape;
  NodeId dtype;
  bool fortran;
  bool is_padded;  ///< If true, the data follows a byte that counts the padding, and that padding.
  std::optional<std::uint64_t> nbytes;  ///< This is nullopt if the data is a pickle, as for objects.
};

/// Returns true if `node` is the wrapper's class.
[[nodiscard]] bool is_joblib_wrapper(const Graph& graph, NodeId node);

/// Returns nullopt if the object `wrapper` is malformed.
[[nodiscard]] std::optional<JoblibArray> describe_joblib_array(const Graph& graph, NodeId wrapper);

/// Adds the array whose bytes are the node `data`.
[[nodiscard]] NodeId add_joblib_array(Graph& graph, const JoblibArray& array, NodeId data);

}  // namespace ferry::detail
