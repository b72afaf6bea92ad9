#include "ops/path_editor.h"

#include <algorithm>

#include "graph/children.h"
#include "ops/replace_value.h"

namespace ferry::detail {

PathEditor::PathEditor(Document& document, const Outline& outline, Transaction& transaction)
    : document_(document),
      graph_(document.graph),
      outline_(outline),
      transaction_(transaction),
      refers_to_itself_(outline.size()) {
  for (EntryId id = 0; id < outline.size(); ++id) {
    const EntryId first = outline[id].same_as;
    if (first == kNoEntry) continue;
    if (id < outline[first].end) {
      refers_to_itself_[first] = true;
    } else {
      second_paths_.try_emplace(first, id);
    }
  }
}

void PathEditor::run(const Selector& selector, std::size_t patterns,
                     const std::function<void(EntryId)>& visit) {
  // A container is searched once for each state. Where two paths lead to the same change, they go on sharing
  // it.
  std::map<std::pair<NodeId, Selector::State>, NodeId> searched;
  const auto arrive = [&](EntryId id, Selector::State state) {
    enter(id, std::move(state));
    Frame& frame = frames_.back();
    const EntryId end = outline_[frame.listed_at].end;
    if (frame.state.find(static_cast<char32_t>(patterns)) != Selector::State::npos) {
      frame.next_child = end;
      return visit(id);
    }
    // A tuple of plain values is shared only by chance, so each of its paths counts as one of its own.
    const bool is_flat_tuple = graph_.is(frame.node, Kind::tuple) &&
                               std::ranges::none_of(graph_.items(frame.node),
                                                    [&](NodeId item) { return has_contents(graph_, item); });
    if (frame.next_child == end || is_flat_tuple) return;
    const auto [earlier, is_new] = searched.try_emplace({frame.node, frame.state}, frame.node);
    if (is_new) return;
    frame.next_child = end;
    if (earlier->second != frame.node) replace(earlier->second);
  };

  arrive(0, selector.start());
  while (!frames_.empty()) {
    Frame& frame = frames_.back();
    if (frame.next_child == outline_[frame.listed_at].end) {
      const auto found = searched.find({outline_[frame.id].node, frame.state});
      if (found != searched.end() && frame.node != found->first.first) found->second = frame.node;
      frames_.pop_back();
      writable_ = std::min(writable_, frames_.size());
      continue;
    }
    const EntryId child = std::exchange(frame.next_child, outline_[frame.next_child].end);
    const Entry& entry = outline_[child];
    // An object's `__dict__` may have a path of its own, and is then listed as part of that object.
    const NodeId node = outline_[frame.id].node;
    if (node != outline_[frame.listed_at].node && entry.container != graph_.mapping(node)) continue;
    if (entry.slot == Entry::Slot::key && selector.has_wildcards()) continue;
    Selector::State state = selector.step(frame.state, entry.segment, Selector::Match::whole_keys);
    if (!state.empty()) arrive(child, std::move(state));
  }
}

void PathEditor::enter(EntryId id, Selector::State state) {
  const EntryId listed_at = outline_[id].same_as == kNoEntry ? id : outline_[id].same_as;
  frames_.push_back({id, listed_at, listed_at + 1, std::move(state), outline_[id].node});
}

const Document* PathEditor::program() const {
  for (const Frame& frame : frames_) {
    if (const Document* found = program_at(outline_, frame.id)) return found;
  }
  return nullptr;
}

NodeId PathEditor::replace(NodeId value) {
  const NodeId owner = make_writable(frames_.size() - 1);
  put(frames_.size() - 1, value);
  return owner;
}

/// Returns the node of the last of the first `depth` frames.
NodeId PathEditor::make_writable(std::size_t depth) {
  for (; writable_ < depth; ++writable_) {
    Frame& frame = frames_[writable_];
    const auto second = second_paths_.find(frame.listed_at);
    const bool has_second_path = second != second_paths_.end();
    const bool is_shared = has_second_path || (writable_ > 0 && frames_[writable_ - 1].is_shared);
    const bool can_copy = !refers_to_itself_[frame.listed_at] && !graph_.is(frame.node, Kind::tensor);
    const bool is_tuple = graph_.is(frame.node, Kind::tuple);
    if (has_second_path && !is_tuple) {
      sharings_.push_back({frame.node, path_to(writable_ + 1),
                           outline_.path(frame.id == frame.listed_at ? second->second : frame.listed_at),
                           can_copy});
    }
    frame.is_shared = is_shared && can_copy;
    // A tuple may also be shared with a place that has no path, such as the arguments of a device.
    if (!can_copy || !(is_shared || is_tuple)) continue;
    copy_node(frame);
    put(writable_, frame.node);
  }
  return depth == 0 ? kNoNode : frames_[depth - 1].node;
}

/// Copies a node together with the containers that hold its children, but not the children themselves.
void PathEditor::copy_node(Frame& frame) {
  const auto copy_container = [&](NodeId node) {
    if (node == kNoNode) return node;
    return frame.copies[node] = graph_.add_container(graph_.kind(node), graph_.items(node));
  };
  const auto copy_mapping = [&](NodeId node) {
    if (!graph_.is(node, Kind::object)) return node == Graph::kNone ? node : copy_container(node);
    Object object = graph_.object(node);
    object.items = copy_container(object.items);
    object.pairs = copy_container(object.pairs);
    return graph_.add_object(object);
  };
  frame.node = copy_mapping(frame.node);
  if (!graph_.is(frame.node, Kind::object)) return;
  NodeId& state = graph_.object(frame.node).state;
  if (attribute_dicts(graph_, state).empty()) return;
  state = copy_mapping(state);
  if (!graph_.is(state, Kind::tuple)) return;
  for (NodeId& half : graph_.items(state)) half = copy_mapping(half);
}

void PathEditor::put(std::size_t level, NodeId value) {
  Entry entry = outline_[frames_[level].id];
  if (level == 0) return replace_value(document_, kNoNode, entry, value, transaction_);
  const Frame& parent = frames_[level - 1];
  if (const auto copy = parent.copies.find(entry.container); copy != parent.copies.end())
    entry.container = copy->second;
  replace_value(document_, parent.node, entry, value, transaction_);
}

std::string PathEditor::path_to(std::size_t depth) const {
  std::vector<const Segment*> upwards;
  while (depth-- > 1) upwards.push_back(&outline_[frames_[depth].id].segment);
  return path_text(upwards);
}

}  // namespace ferry::detail
