// What a node holds, and the segment that names each of those things.
#pragma once

#include <deque>
#include <string>
#include <vector>

#include "graph/outline.h"

namespace ferry::detail {

/// The dicts that hold the attributes in an object's or tensor's `state`: `__dict__`, then `__slots__`.
/// Empty if the state has some other form.
[[nodiscard]] std::vector<NodeId> attribute_dicts(const Graph& graph, NodeId state);

/// True if `node` can hold anything that has a path.
[[nodiscard]] bool has_contents(const Graph& graph, NodeId node);

/// Lists a node's children under segments that all differ.
class ChildLister {
 public:
  /// `spellings` keeps the text of segments that the graph does not hold.
  ChildLister(const Graph& graph, std::deque<std::string>& spellings)
      : graph_(graph), spellings_(spellings) {}

  /// Without `inline_attributes`, the state is one child, `<state>`. The result lasts until the next call.
  std::vector<Entry>& list(NodeId node, bool inline_attributes);

  /// The dicts whose entries the last list() gave as attributes.
  [[nodiscard]] const std::vector<NodeId>& inlined() const { return inlined_; }

 private:
  void add_field(std::string_view name, NodeId node);
  void add_items(NodeId container, Entry::Slot slot);
  void add_pairs(NodeId dict, Entry::Slot slot);
  void add_object(const Object& object, bool inline_attributes);
  void add_state(NodeId state, bool inline_attributes);
  bool merge_attributes(std::size_t first_attribute);
  void mark_ambiguous();
  Segment key_segment(NodeId key, std::size_t ordinal);

  const Graph& graph_;
  std::deque<std::string>& spellings_;
  std::vector<Entry> children_;
  std::vector<NodeId> inlined_;
};

}  // namespace ferry::detail
