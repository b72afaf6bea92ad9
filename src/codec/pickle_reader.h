// Reads a pickle of protocol 0 to 5 into a graph. It imports nothing, calls nothing and does not recurse.
#pragma once

#include <string_view>
#include <vector>

#include "codec/cursor.h"
#include "codec/pickle_limits.h"
#include "graph/document.h"

namespace ferry::detail {

/// Says where a pickle's strings lie, so that one use of a string can be replaced without touching the
/// others.
struct PickleSpans {
  struct StringUse {
    NodeId node;      ///< Each use of a memoized string gets a node of its own.
    NodeId original;  ///< This is the node of the string's first use.
    Extent opcode;
  };

  std::vector<StringUse> strings;  ///< They are in the order of their nodes.
  std::vector<Extent> frames;      ///< These opcodes hold lengths. A pickle is still valid without them.
};

struct PickleOptions {
  /// Bytes that are passed to this global ("module\nname") are left in the file, and become a Kind::extent
  /// node.
  std::string_view defer_argument_of{};
  /// If true, each persistent id is the id of a node that the graph already holds. This is only for pickles
  /// that this library made.
  bool ids_are_nodes = false;
  /// If true, a large bytes value is left in the file as a Kind::file node.
  bool leaves_large_bytes = false;
  /// If true, joblib's arrays are read, whose data lies between the opcodes. Large ones get Kind::file nodes.
  bool joblib_arrays = false;
  PickleSpans* spans = nullptr;  ///< If this is set, it is filled in.
  PickleLimits limits{};
  PickleVocabulary* vocabulary = nullptr;  ///< If this is set, what the pickle uses is added to it.
};

/// Reads one pickle and leaves the cursor after it. Returns its root. A call's node is always newer than
/// the nodes of its callable and of its tuple of arguments.
[[nodiscard]] NodeId read_pickle(Cursor& cursor, Graph& graph, const PickleOptions& options = {});

/// A program's pickles, which are patched in memory, have at most this size.
inline constexpr std::uint64_t kLargePickle = 128U << 20U;

}  // namespace ferry::detail
