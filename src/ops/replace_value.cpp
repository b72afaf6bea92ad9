#include "ops/replace_value.h"

#include "graph/children.h"

namespace ferry::detail {
namespace {

/// Returns the files that the outline looks through at an entry, from the outermost to the innermost.
std::vector<FileRef> files_at(const Graph& graph, const Entry& entry) {
  std::vector<FileRef> files;
  for (NodeId node = entry.file; graph.is(node, Kind::file) && graph.file(node).root != kNoNode;
       node = graph.file(node).root)
    files.push_back(graph.file(node));
  return files;
}

NodeId& field_named(Graph& graph, NodeId owner, std::string_view name) {
  if (graph.is(owner, Kind::tensor))
    return name == "hooks" ? graph.tensor(owner).hooks : graph.tensor(owner).state;
  Object& object = graph.object(owner);
  if (name == "callable") return object.callable;
  if (name == "args") return object.args;
  if (name == "kwargs") return object.kwargs;
  if (name == "items") return object.items;
  return name == "setter" ? object.setter : object.state;
}

}  // namespace

void replace_value(Document& document, NodeId owner, const Entry& entry, NodeId value,
                   Transaction& transaction) {
  Graph& graph = document.graph;
  for (std::vector<FileRef> files = files_at(graph, entry); !files.empty(); files.pop_back()) {
    files.back().root = value;
    value = graph.add_file(files.back());
  }
  if (owner == kNoNode) return transaction.assign(document.root, value);
  if (entry.slot == Entry::Slot::field)
    return transaction.assign(field_named(graph, owner, entry.segment.text), value);
  transaction.assign_item(graph, entry.container, entry.position, value);

  // A dict with attribute access also holds each value as an attribute, which has to change with the item.
  if (entry.slot != Entry::Slot::value || entry.segment.type != Segment::Type::name ||
      !graph.is(owner, Kind::object))
    return;
  const NodeId old = entry.file != kNoNode ? entry.file : entry.node;
  const auto is_alias = [&](NodeId other) {
    // A pickle does not preserve the identity of numbers, so they are compared by value.
    return other == old || (graph.kind(other) == graph.kind(old) && graph.kind(old) <= Kind::real &&
                            graph.integer(other) == graph.integer(old));
  };
  for (const NodeId dict : attribute_dicts(graph, graph.object(owner).state)) {
    const std::span<const NodeId> pairs = graph.items(dict);
    for (std::size_t i = 0; i < pairs.size(); i += 2) {
      if (graph.bytes(pairs[i]) == entry.segment.text && is_alias(pairs[i + 1]))
        transaction.assign_item(graph, dict, i + 1, value);
    }
  }
}

void replace_value(Document& document, const Outline& outline, EntryId id, NodeId value,
                   Transaction& transaction) {
  replace_value(document, id == 0 ? kNoNode : outline[outline[id].parent].node, outline[id], value,
                transaction);
}

const Document* program_at(const Outline& outline, EntryId id) {
  const Document& document = outline.document();
  if (id == 0 && document.program) return &document;
  for (const FileRef& file : files_at(document.graph, outline[id])) {
    const Document* opened = document.nested[file.index].opened.get();
    if (opened != nullptr && opened->program) return opened;
  }
  return nullptr;
}

}  // namespace ferry::detail
