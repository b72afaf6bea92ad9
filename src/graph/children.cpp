#include "graph/children.h"

#include <algorithm>
#include <unordered_map>

#include "base/big_integer.h"
#include "graph/values.h"

namespace ferry::detail {
namespace {

using Slot = Entry::Slot;

constexpr std::size_t kLongSequence = 16;

/// Returns the dict node of a dict or a plain OrderedDict if all its keys are strings, and otherwise kNoNode.
NodeId named_values(const Graph& graph, NodeId node) {
  const bool ordered = graph.is_call(node, "collections", "OrderedDict") &&
                       graph.object(node).state == kNoNode && graph.items(graph.object(node).args).empty();
  const NodeId dict = ordered || graph.is(node, Kind::dict) ? graph.mapping(node) : kNoNode;
  if (dict == kNoNode) return kNoNode;
  const std::span<const NodeId> pairs = graph.items(dict);
  for (std::size_t i = 0; i < pairs.size(); i += 2) {
    if (!graph.is(pairs[i], Kind::string)) return kNoNode;
  }
  return dict;
}

}  // namespace

std::vector<NodeId> attribute_dicts(const Graph& graph, NodeId state) {
  if (const NodeId dict = named_values(graph, state); dict != kNoNode) return {dict};
  std::vector<NodeId> dicts;
  if (!graph.is(state, Kind::tuple) || graph.items(state).size() != 2) return dicts;
  for (const NodeId half : graph.items(state)) {
    if (half == Graph::kNone) continue;
    dicts.push_back(named_values(graph, half));
    if (dicts.back() == kNoNode) return {};
  }
  return dicts;
}

bool has_contents(const Graph& graph, NodeId node) {
  switch (graph.kind(node)) {
    case Kind::tuple:
    case Kind::list:
    case Kind::set:
    case Kind::frozenset:
    case Kind::dict: return !graph.items(node).empty();
    case Kind::object: return !as_device(graph, node);
    case Kind::tensor: return graph.tensor(node).state != kNoNode || graph.tensor(node).hooks != kNoNode;
    default: return false;
  }
}

std::vector<Entry>& ChildLister::list(NodeId node, bool inline_attributes) {
  children_.clear();
  inlined_.clear();
  switch (graph_.kind(node)) {
    case Kind::tuple:
    case Kind::list: add_items(node, Slot::item); break;
    case Kind::set:
    case Kind::frozenset: add_items(node, Slot::member); break;
    case Kind::dict: add_pairs(node, Slot::value); break;
    case Kind::object: add_object(graph_.object(node), inline_attributes); break;
    case Kind::tensor:
      add_field("hooks", graph_.tensor(node).hooks);
      add_state(graph_.tensor(node).state, inline_attributes);
      break;
    default: break;
  }
  mark_ambiguous();
  return children_;
}

void ChildLister::add_field(std::string_view name, NodeId node) {
  if (node == kNoNode || node == Graph::kNone || node == Graph::kEmptyTuple) return;
  if (name == "state" || !graph_.is(node, Kind::global))
    children_.push_back({.segment = Segment::special(name), .node = node});
}

void ChildLister::add_items(NodeId container, Slot slot, bool may_abbreviate) {
  if (abbreviates_ && may_abbreviate && graph_.items(container).size() > kLongSequence)
    return children_.push_back({.segment = Segment::index(0), .container = container, .slot = slot});
  std::uint32_t position = 0;
  for (const NodeId item : graph_.items(container)) {
    children_.push_back({.segment = Segment::index(position),
                         .node = item,
                         .container = container,
                         .position = position,
                         .slot = slot});
    ++position;
  }
}

Segment ChildLister::key_segment(NodeId key, std::size_t ordinal) {
  switch (graph_.kind(key)) {
    case Kind::string:
    case Kind::old_string: return Segment::name(graph_.bytes(key));
    case Kind::integer: return Segment::index(graph_.integer(key));
    case Kind::none: return Segment::special("None");
    case Kind::boolean: return Segment::special(key == Graph::kTrue ? "True" : "False");
    case Kind::big_integer:
      if (std::optional<std::string> decimal = big_integer_to_decimal(graph_.bytes(key))) {
        return {owned_text_.emplace_back(std::move(*decimal)), -1, Segment::Type::index};
      }
      break;
    default: break;
  }
  return Segment::special("value", static_cast<std::int64_t>(ordinal));
}

void ChildLister::add_pairs(NodeId dict, Slot slot) {
  const std::span<const NodeId> pairs = graph_.items(dict);
  children_.reserve(children_.size() + pairs.size() / 2);
  for (std::uint32_t i = 0; i < pairs.size(); i += 2) {
    const NodeId key = pairs[i];
    if (graph_.is(key, Kind::tensor) || graph_.is(key, Kind::storage) || has_contents(graph_, key)) {
      children_.push_back({.segment = Segment::special("key", i / 2),
                           .node = key,
                           .container = dict,
                           .position = i,
                           .slot = Slot::key});
    }
    children_.push_back({.segment = key_segment(key, i / 2),
                         .node = pairs[i + 1],
                         .container = dict,
                         .position = i + 1,
                         .slot = slot});
  }
}

void ChildLister::add_object(const Object& object, bool inline_attributes) {
  add_field("callable", object.callable);
  add_field("args", object.args);
  add_field("kwargs", object.kwargs);
  if (object.pairs != kNoNode) {
    // The list's positions could clash with integer keys, so the items go under `<items>`.
    add_field("items", object.items);
    add_pairs(object.pairs, Slot::value);
  } else if (object.items != kNoNode) {
    add_items(object.items, Slot::item,
              object.state == kNoNode);  // An attribute could be named like an item.
  }
  add_field("setter", object.setter);
  add_state(object.state, inline_attributes);
}

void ChildLister::add_state(NodeId state, bool inline_attributes) {
  if (state == kNoNode) return;
  const std::size_t first = children_.size();
  if (inline_attributes) inlined_ = attribute_dicts(graph_, state);
  for (const NodeId dict : inlined_) add_pairs(dict, Slot::attribute);
  if (!inlined_.empty() && merge_attributes(first)) return;
  inlined_.clear();
  children_.resize(first);
  add_field("state", state);
}

/// A dict with attribute access holds each value both as an item and as an attribute. This drops the
/// attribute, so that the value has one path. Returns false if one name has two different values.
bool ChildLister::merge_attributes(std::size_t first_attribute) {
  if (first_attribute == 0 && inlined_.size() == 1) return true;
  std::unordered_map<std::string_view, Entry*> attributes;
  for (Entry& attribute : std::span(children_).subspan(first_attribute)) {
    if (!attributes.emplace(attribute.segment.text, &attribute).second) return false;
  }
  for (const Entry& item : std::span(children_).first(first_attribute)) {
    const auto match =
        item.segment.type == Segment::Type::name ? attributes.find(item.segment.text) : attributes.end();
    if (match == attributes.end()) continue;
    // A pickle does not preserve the identity of numbers, so they are compared by value.
    const NodeId other = match->second->node;
    const bool numbers = graph_.kind(other) == graph_.kind(item.node) && graph_.kind(other) <= Kind::real;
    if (numbers ? graph_.integer(other) != graph_.integer(item.node) : other != item.node) return false;
    match->second->node = kNoNode;
  }
  std::erase_if(children_, [](const Entry& entry) { return entry.node == kNoNode; });
  return true;
}

void ChildLister::mark_ambiguous() {
  std::unordered_map<std::string_view, Segment*> numeric_names;
  const auto is_index = [](const Entry& entry) { return entry.segment.type == Segment::Type::index; };
  if (std::ranges::none_of(children_, is_index)) return;
  for (Entry& child : children_) {
    Segment& segment = child.segment;
    if (segment.type == Segment::Type::name && is_integer_text(segment.text))
      numeric_names[segment.text] = &segment;
  }
  if (numeric_names.empty()) return;
  for (Entry& child : children_) {
    const auto match = is_index(child) ? numeric_names.find(child.segment.plain()) : numeric_names.end();
    if (match != numeric_names.end()) match->second->ambiguous = true;
  }
}

}  // namespace ferry::detail
