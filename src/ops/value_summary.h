// Describes one value of a document for people, without going into its children.
#pragma once

#include <optional>
#include <string>

#include "graph/document.h"
#include "tensorferry/tree.h"

namespace ferry::detail {

/// Returns the value of a plain node or of a numpy scalar. Any other node has none.
[[nodiscard]] TreeRow::Value plain_value(const Document& document, NodeId node);

/// Spells a value as Python would, if it is made of plain values alone and takes only part of a line.
[[nodiscard]] std::optional<std::string> spelled_in_full(const Document& document, NodeId node);

/// Returns true for a long list or the like of plain values, whose first items value_summary() shows.
[[nodiscard]] bool is_plain_sequence(const Graph& graph, NodeId node);

/// Returns one short line, such as `0.001`, `dict of 5` or `float32 [3, 3] on cuda:0`.
[[nodiscard]] std::string value_summary(const Document& document, NodeId node);

}  // namespace ferry::detail
