// Names and briefly describes values, for the reports of a diff and of an edit.
#pragma once

#include <optional>
#include <string>

#include "graph/document.h"

namespace ferry::detail {

/// Returns the name of a class or function. Before protocol 4, a nested one is pickled as getattr(Outer,
/// "Inner").
[[nodiscard]] std::optional<std::string> imported_name(const Graph& graph, NodeId node);

/// Returns the type name that is compared. An OrderedDict counts as a dict, since not every format records
/// the difference.
[[nodiscard]] std::string kind_of(const Graph& graph, NodeId node);

/// Returns a number or a string as it is, a tensor's dtype and shape, and the type of anything else.
[[nodiscard]] std::string describe_value(const Document& document, NodeId node);

}  // namespace ferry::detail
