// The allowlist: which of a file's calls and names may be built without being trusted.
//
// Allowing a name is not enough. Each call is allowed only with the arguments and the kind of filling that
// its own pickling produces, so that nothing but a fresh instance of a listed class is ever altered.
#pragma once

#include <cstdint>
#include <string_view>

#include "graph/graph.h"

namespace ferry::detail {

enum class Allowed : std::uint8_t {
  no,
  as_written,  ///< The call can be made as the file states it.
  // numpy trusts pickled state enough to corrupt memory, so its values are built through its public API.
  numpy_dtype,
  numpy_array,
  numpy_buffer,
  numpy_scalar,
};

[[nodiscard]] Allowed check_allowlist(const Graph& graph, NodeId object);

/// True for a global that may be a value: a dtype, or a class whose mere presence can do nothing.
[[nodiscard]] bool is_allowed_value(const Graph& graph, NodeId global);

/// True if `state` is absent, or only sets attributes, none of which Python treats specially.
[[nodiscard]] bool is_plain_state(const Graph& graph, NodeId state);

/// True if setting `state` on a tensor would write into its storage, perhaps over indices already checked.
[[nodiscard]] bool writes_values(const Graph& graph, NodeId state);

/// Hashing a key visits all its nested tuples, recursively and without noticing shared ones. This fails for
/// a key that would overflow the stack, or once `budget` visits are spent.
void check_hashable(const Graph& graph, NodeId key, std::uint64_t& budget, std::string_view file);

}  // namespace ferry::detail
