// Lists the children of a node, each with the path segment that names it.
#pragma once

#include <deque>
#include <string>
#include <vector>

#include "graph/outline.h"

namespace ferry::detail {

/// Returns the dicts that hold the attributes in an object's or tensor's `state`: `__dict__`, then
/// `__slots__`. The result is empty if the state has some other form.
[[nodiscard]] std::vector<NodeId> attribute_dicts(const Graph& graph, NodeId state);

/// Returns true if `node` can hold anything that has a path.
[[nodiscard]] bool has_contents(const Graph& graph, NodeId node);

/// Lists a node's children, and gives each a different segment.
class ChildLister {
 public:
  /// `owned_text` stores the text of segments that the graph does not hold.
  ChildLister(const Graph& graph, std::deque<std::string>& owned_text)
      : graph_(graph), owned_text_(owned_text) {}

  /// If `inline_attributes` is false, the state is listed as one child, `<state>`. The result is valid until
  /// the next call.
  std::vector<Entry>& list(NodeId node, bool inline_attributes);

  /// From now on one entry, whose node is kNoNode, stands for all the items of a long sequence.
  void abbreviate_sequences() { abbreviates_ = true; }

  /// Returns the dicts whose entries the last call of list() returned as attributes.
  [[nodiscard]] const std::vector<NodeId>& inlined() const { return inlined_; }

 private:
  void add_field(std::string_view name, NodeId node);
  void add_items(NodeId container, Entry::Slot slot, bool may_abbreviate = true);
  void add_pairs(NodeId dict, Entry::Slot slot);
  void add_object(const Object& object, bool inline_attributes);
  void add_state(NodeId state, bool inline_attributes);
  bool merge_attributes(std::size_t first_attribute);
  void mark_ambiguous();
  Segment key_segment(NodeId key, std::size_t ordinal);

  const Graph& graph_;
  std::deque<std::string>& owned_text_;
  std::vector<Entry> children_;
  std::vector<NodeId> inlined_;
  bool abbreviates_ = false;
};

}  // namespace ferry::detail
