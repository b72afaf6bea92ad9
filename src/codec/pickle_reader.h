// Reads a pickle of protocol 0 to 5 into a graph. It imports nothing, calls nothing and does not recurse.
#pragma once

#include <string_view>

#include "codec/cursor.h"
#include "graph/graph.h"

namespace ferry::detail {

struct PickleOptions {
  /// Bytes that are the argument of this global ("module\nname") stay in the file, as Kind::extent.
  std::string_view defer_argument_of{};
  /// Each persistent id is the number of a node that the graph holds already. Only for our own pickles.
  bool ids_are_nodes = false;
};

/// Reads one pickle and leaves the cursor after it. Returns its root. A call's node is always newer than
/// the nodes of its callable and of its tuple of arguments.
[[nodiscard]] NodeId read_pickle(Cursor& cursor, Graph& graph, const PickleOptions& options = {});

/// From this size a pickle that could be beyond a limit is measured before it is held in memory.
inline constexpr std::uint64_t kLargePickle = 128U << 20U;

/// Throws as read_pickle() would for a limit, but skips the content of strings.
void measure_pickle(Cursor& cursor, const PickleOptions& options = {});

}  // namespace ferry::detail
