// Finds the containers of a document that an outline with a focus has to list. It needs one byte for each
// node, where an outline needs an entry for each path.
#pragma once

#include <cstdint>
#include <vector>

#include "graph/outline.h"

namespace ferry::detail {

struct OutlineSurvey {
  /// These are the bits of `marks`.
  enum Mark : std::uint8_t {
    leads = 1,       ///< The node is wanted, or something within it is.
    selects = 2,     ///< A selector ends within the node, so an edit may need all its children.
    with_state = 4,  ///< An earlier path lists the node's attributes.
  };

  std::vector<std::uint8_t> marks;
  EntryId paths = 0;
  bool can_fold = true;

  [[nodiscard]] bool opens(NodeId node) const { return (marks[node] & (leads | selects)) != 0; }
};

/// Throws ErrorKind::limit if the paths are beyond a limit.
[[nodiscard]] OutlineSurvey survey_outline(const Document& document, const Focus& focus);

/// Returns true for a node that the outline has to list wherever it is.
[[nodiscard]] bool is_in_focus(const Graph& graph, NodeId node, const Focus& focus);

}  // namespace ferry::detail
