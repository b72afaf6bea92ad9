// Parses the JSON of an exported program, and remembers where each device is spelled.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>

#include "graph/program.h"

namespace ferry::detail {

/// The values are the dicts, lists and scalars of a graph of its own. The `metadata` of operators, which
/// holds their stack traces, is left out.
class ExportJson {
 public:
  /// `file` and `record` are the names that error messages use.
  ExportJson(std::string json, std::string_view file, std::string_view record);

  [[nodiscard]] const Graph& graph() const { return graph_; }
  [[nodiscard]] NodeId root() const { return root_; }

  /// Returns the value under `key` if `dict` is a dict and the value has that kind, and otherwise kNoNode.
  [[nodiscard]] NodeId find(NodeId dict, std::string_view key, Kind kind) const;
  /// Returns the string under `key`, or an empty one.
  [[nodiscard]] std::string_view string(NodeId dict, std::string_view key) const;

  /// If `node` is a device, returns the patch that would replace it, with neither a storage nor a node yet.
  [[nodiscard]] const Patch* device(NodeId node) const;

  /// Returns the name of an operator's node in the graph, or an empty string if `node` is something else.
  [[nodiscard]] std::string_view operator_name(NodeId node) const;

 private:
  class Events;

  Graph graph_;
  NodeId root_ = Graph::kNone;
  std::unordered_map<NodeId, Patch> devices_;
};

}  // namespace ferry::detail
