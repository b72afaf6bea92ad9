#include "ops/reroot.h"

#include <algorithm>

#include "base/fail.h"
#include "graph/selection.h"
#include "ops/replace_value.h"

namespace ferry::detail {
namespace {

/// Returns a dict of the items of `dict` whose keys start with `prefix`, with the prefix cut off. `_metadata`
/// is keyed by module, so there the prefix without its dot becomes the empty key.
NodeId items_under(Graph& graph, NodeId dict, std::string_view prefix, bool keyed_by_module) {
  std::vector<NodeId> kept;
  const std::span<const NodeId> pairs = graph.items(dict);
  for (std::size_t i = 0; i < pairs.size(); i += 2) {
    if (!graph.is(pairs[i], Kind::string)) continue;
    const std::string_view key = graph.bytes(pairs[i]);
    if (key.starts_with(prefix) || (keyed_by_module && key == prefix.substr(0, prefix.size() - 1))) {
      kept.insert(kept.end(),
                  {graph.add_string(key.substr(std::min(prefix.size(), key.size()))), pairs[i + 1]});
    }
  }
  return graph.add_container(Kind::dict, kept);
}

NodeId mapping_under(Graph& graph, NodeId mapping, std::string_view prefix, bool keyed_by_module) {
  const NodeId pairs = items_under(graph, graph.mapping(mapping), prefix, keyed_by_module);
  if (!graph.is_call(mapping, "collections", "OrderedDict")) return pairs;
  return graph.add_object(
      {.callable = graph.object(mapping).callable, .args = Graph::kEmptyTuple, .pairs = pairs});
}

}  // namespace

RootChoice choose_root(const Outline& outline, const std::string& path, const std::vector<bool>& removals) {
  const Selector selector(path);
  if (selector.has_wildcards()) {
    fail(ErrorKind::argument, text("the root '{}' has a wildcard, but must name one thing.", escaped(path)),
         "Give a path as `ferry ls` prints it. To select several things, keep them instead.");
  }
  EntryId current = 0;
  for (std::size_t position = 0; position < selector.size(); ++position) {
    if (outline[current].same_as != kNoEntry) current = outline[current].same_as;
    const std::vector<EntryId> children = outline.children(current);
    const auto child = std::ranges::find_if(
        children, [&](EntryId id) { return selector.names(position, outline[id].segment); });
    if (child == children.end()) {
      const std::optional<std::string_view> stem =
          position + 1 == selector.size() ? selector.dotted_prefix() : std::nullopt;
      const std::string prefix = std::string(stem.value_or("")) + '.';
      const auto is_under = [&](EntryId id) {
        return outline[id].slot == Entry::Slot::value && outline[id].segment.text.starts_with(prefix);
      };
      if (stem && std::ranges::any_of(children, is_under)) return {current, prefix};
      fail_no_match(outline, selector);
    }
    current = *child;
    if (removals[current]) {
      fail(
          ErrorKind::no_match,
          text("the root '{}' of {} is not among what is kept.", escaped(path), outline.document().name),
          text("Selectors name the input's paths, so those for its contents start with {}/.", escaped(path)));
    }
  }
  return {current};
}

NodeId make_root(Document& document, const Outline& outline, const RootChoice& choice) {
  Graph& graph = document.graph;
  const NodeId node = outline[choice.entry].node;
  if (choice.prefix.empty()) return node;
  const NodeId root = mapping_under(graph, node, choice.prefix, false);
  if (graph.items(graph.mapping(root)).empty()) {
    fail(ErrorKind::no_match,
         text("no key of {} is left under the root's prefix '{}'.", document.name, escaped(choice.prefix)),
         "The other edits have dropped or renamed them all. Make the root in a step of its own.");
  }
  const NodeId metadata =
      graph.is(root, Kind::object) ? graph.find(graph.object(node).state, "_metadata") : kNoNode;
  if (graph.mapping(metadata) != kNoNode) {
    const std::vector<NodeId> state{graph.add_string("_metadata"),
                                    mapping_under(graph, metadata, choice.prefix, true)};
    graph.object(root).state = graph.add_container(Kind::dict, state);
  }
  return root;
}

std::optional<Document> rooted_view(const Document& document, const std::string& path) {
  const Outline outline(document, {.root = path});
  const RootChoice choice = choose_root(outline, path, std::vector<bool>(outline.size()));
  if (choice.entry == 0 && choice.prefix.empty()) return std::nullopt;
  Document view{.name = document.name,
                .format = document.format,
                .graph = document.graph.overlay(),
                .storages = document.storages,
                .attachments = {},
                .metadata = document.metadata,
                .parts = document.parts,
                .inputs = document.inputs,
                .has_checksums = document.has_checksums,
                .trailing_bytes = document.trailing_bytes,
                .unexamined = document.unexamined,
                .nested = document.nested,
                .origin = document.origin};
  view.root = make_root(view, outline, choice);
  if (choice.prefix.empty() && program_at(outline, choice.entry) != nullptr)
    view.unexamined.push_back(text("the code and constants of {}", outline.path(choice.entry)));
  return view;
}

}  // namespace ferry::detail
