// Recognises numpy's arrays and scalars in a graph, in each of the ways in which numpy pickles them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "graph/graph.h"

namespace ferry::detail {

struct NumpyType {
  std::string_view code;  ///< This is such as "f4" or "U12".
  std::int64_t size = 0;  ///< An element has this many bytes.
  bool big_endian = false;
  bool holds_objects = false;
  std::optional<DType> dtype{};  ///< This is set if PyTorch has the same type.
};

/// Reads the call `numpy.dtype(...)`. Returns nullopt if `node` is anything else.
[[nodiscard]] std::optional<NumpyType> as_numpy_type(const Graph& graph, NodeId node);

/// Describes an array or a scalar whose elements are plain bytes.
struct NumpyValue {
  NodeId array_class = kNoNode;  ///< This is set if the pickle names the class, which may be a subclass.
  NodeId type_node = kNoNode;
  NumpyType type{};
  NodeId data = kNoNode;  ///< These are bytes or, from Python 2, a string. Their size is not checked.
  std::vector<std::int64_t> shape{};
  std::vector<std::int64_t> strides{};  ///< These count elements.
  std::uint64_t nbytes = 0;
  bool fortran = false;
  bool is_scalar = false;
};

[[nodiscard]] std::optional<NumpyValue> as_numpy_value(const Graph& graph, NodeId node);

/// Returns the size of an array whose shape is the tuple `shape`, or nullopt if no array has that shape.
[[nodiscard]] std::optional<std::uint64_t> numpy_nbytes(const Graph& graph, NodeId shape,
                                                        const NumpyType& type);

}  // namespace ferry::detail
