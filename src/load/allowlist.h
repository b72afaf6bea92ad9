// The allowlist decides which calls and globals in a file may be built when the caller has not trusted them.
//
// An allowlist of names alone would be unsafe. A call is allowed only with the arguments, items and state
// that pickling its class produces, so a file can alter nothing but a new instance of a listed class.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "graph/graph.h"

namespace ferry::detail {

enum class Allowed : std::uint8_t {
  no,
  as_written,  ///< The call can be made as the file states it.
  // A crafted pickle state can make numpy corrupt memory, so these values are built through its public API.
  numpy_dtype,
  numpy_array,
  numpy_buffer,
  numpy_scalar,
};

[[nodiscard]] Allowed check_allowlist(const Graph& graph, NodeId object);

/// Returns true for a global that is safe as a value, such as a dtype or a class that does nothing unless it
/// is called.
[[nodiscard]] bool is_allowed_value(const Graph& graph, NodeId global);

/// Returns true if `state` is absent, or only sets attributes that have no dunder names.
[[nodiscard]] bool is_plain_state(const Graph& graph, NodeId state);

/// Returns true if setting `state` on a tensor would write into its storage, which could overwrite indices
/// that were already checked.
[[nodiscard]] bool writes_values(const Graph& graph, NodeId state);

/// Python hashes a tuple recursively, and visits a shared tuple each time that it occurs. This throws for a
/// key that would overflow the stack, or once `budget` visits are spent.
void check_hashable(const Graph& graph, NodeId key, std::uint64_t& budget, std::string_view file);

}  // namespace ferry::detail
