#include "graph/path_walk.h"

#include <algorithm>
#include <utility>

#include "base/fail.h"
#include "base/limits.h"

namespace ferry::detail {

PathWalk::PathWalk(const Document& document, std::deque<std::string>& owned_text)
    : document_(document),
      lister_(document.graph, owned_text),
      expanded_at_(document.graph.size(), kNoEntry) {
  lister_.abbreviate_sequences();
}

EntryId PathWalk::run(std::string_view name) {
  name_ = name;
  visit({.node = document_.root}, 0);
  while (depth_ > 0) {
    Level& level = levels_[depth_ - 1];
    if (level.next == level.children.size()) {
      --depth_;
      leave(level.id, count_);
      continue;
    }
    Entry child = level.children[level.next];
    child.parent = level.id;
    if (child.node != kNoNode) {
      ++level.next;
    } else {
      const std::span<const NodeId> items = graph().items(child.container);
      child.node = items[child.position];
      child.segment = Segment::index(child.position);
      if (++level.children[level.next].position == items.size()) ++level.next;
      if (!visits_item(child)) continue;
    }
    visit(child, level.path_bytes + child.segment.text.size() + 2);
  }
  return count_;
}

/// Attributes that another path has already listed are not listed again.
PathWalk::Expansion PathWalk::expansion_of(NodeId node) {
  const NodeId state = graph().is(node, Kind::object)   ? graph().object(node).state
                       : graph().is(node, Kind::tensor) ? graph().tensor(node).state
                                                        : kNoNode;
  if (state == kNoNode) return Expansion::with_attributes;
  const auto listed = [&](NodeId part) {
    const NodeId dict = graph().mapping(part);
    return part == node || expanded_at_[part] != kNoEntry ||
           (dict != kNoNode && expanded_at_[dict] != kNoEntry);
  };
  const bool is_pair = graph().is(state, Kind::tuple) && graph().items(state).size() == 2;
  return listed(state) || (is_pair && std::ranges::any_of(graph().items(state), listed))
             ? Expansion::with_state
             : Expansion::with_attributes;
}

void PathWalk::visit(Entry entry, std::uint64_t path_bytes) {
  const EntryId id = count_++;
  sections_.clear();
  if (id == 0) {
    for (const RootSection& section : document_.sections)
      sections_.push_back({.segment = Segment::special(section.name), .node = section.node});
  }
  look_through_files(entry, id);
  const NodeId node = entry.node;
  Expansion expansion = Expansion::none;
  if (has_contents(graph(), node) && (entry.same_as = expanded_at_[node]) == kNoEntry)
    expansion = expansion_of(node);
  check_limits(node, expansion != Expansion::none, path_bytes);
  if (expansion == Expansion::none && sections_.empty()) {
    enter(entry, expansion, {});
    return leave(id, count_);
  }

  if (depth_ == levels_.size()) levels_.emplace_back();
  Level& level = levels_[depth_++];
  level.children.clear();
  level.next = 0;
  level.id = id;
  level.path_bytes = path_bytes;
  std::span<const NodeId> inlined;
  if (expansion != Expansion::none) {
    expanded_at_[node] = id;
    level.children.swap(lister_.list(node, expansion == Expansion::with_attributes));
    inlined = lister_.inlined();
    for (const NodeId dict : inlined) expanded_at_[dict] = id;
  }
  if (!sections_.empty()) level.children.insert(level.children.end(), sections_.begin(), sections_.end());
  enter(entry, expansion, inlined);
}

/// Replaces a file that is held as bytes by its root. The sections of an inner file come before the outer's.
void PathWalk::look_through_files(Entry& entry, EntryId id) {
  while (graph().is(entry.node, Kind::file) && graph().file(entry.node).root != kNoNode) {
    if (entry.file == kNoNode) entry.file = entry.node;
    const FileRef& file = graph().file(entry.node);
    if (file.sections != kNoNode && std::exchange(expanded_at_[entry.node], id) == kNoEntry) {
      const std::span<const NodeId> pairs = graph().items(file.sections);
      for (std::size_t i = pairs.size(); i > 0; i -= 2) {
        sections_.insert(sections_.begin(),
                         {.segment = Segment::special(graph().bytes(pairs[i - 2])), .node = pairs[i - 1]});
      }
    }
    entry.node = file.root;
  }
}

void PathWalk::check_limits(NodeId node, bool expands, std::uint64_t path_bytes) {
  if (path_bytes > kUsualPathBytes && (graph().is(node, Kind::tensor) || graph().is(node, Kind::storage)) &&
      (long_path_bytes_ += path_bytes - kUsualPathBytes) > kMaxPathBytes) {
    fail_limit(name_, text("the paths of its tensors take more than {}", human_size(kMaxPathBytes)));
  }
  if (expands && depth_ >= kMaxNesting) {
    fail_limit(name_, text("its values are nested more than {} deep", counted(kMaxNesting, "level")));
  }
  if (count_ > kMaxValues) fail_limit(name_, text("it has more than {}", counted(kMaxValues, "path")));
}

}  // namespace ferry::detail
