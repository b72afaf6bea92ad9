#include "graph/outline.h"

#include <algorithm>
#include <unordered_map>

#include <utility>
#include "base/fail.h"
#include "base/limits.h"
#include "graph/children.h"
#include "graph/values.h"

namespace ferry::detail {
namespace {

struct Pending {
  Entry entry;
  std::uint64_t depth = 0;
  std::uint64_t path_bytes = 0;
};

/// Returns true if another path has already listed the attributes of `node`.
bool shares_state(const Graph& graph, NodeId node, const std::vector<EntryId>& expanded_at) {
  const NodeId state = graph.is(node, Kind::object)   ? graph.object(node).state
                       : graph.is(node, Kind::tensor) ? graph.tensor(node).state
                                                      : kNoNode;
  const auto listed = [&](NodeId part) {
    const NodeId dict = graph.mapping(part);
    return expanded_at[part] != kNoEntry || (dict != kNoNode && expanded_at[dict] != kNoEntry);
  };
  if (state == kNoNode) return false;
  const bool is_pair = graph.is(state, Kind::tuple) && graph.items(state).size() == 2;
  return listed(state) || (is_pair && std::ranges::any_of(graph.items(state), listed));
}

}  // namespace

Outline::Outline(const Document& document) : document_(&document) {
  const Graph& graph = document.graph;
  ChildLister lister(graph, owned_text_);
  std::vector<EntryId> expanded_at(graph.size(), kNoEntry);
  std::vector<Pending> pending;
  for (auto section = document.sections.rbegin(); section != document.sections.rend(); ++section)
    pending.push_back({{.segment = Segment::special(section->name), .node = section->node, .parent = 0}, 1});
  pending.push_back({{.node = document.root}});

  std::uint64_t path_bytes = 0;
  while (!pending.empty()) {
    const Pending next = pending.back();
    pending.pop_back();
    const EntryId id = size();
    Entry& entry = entries_.emplace_back(next.entry);
    while (graph.is(entry.node, Kind::file) && graph.file(entry.node).root != kNoNode) {
      if (entry.file == kNoNode) entry.file = entry.node;
      const FileRef& file = graph.file(entry.node);
      if (file.sections != kNoNode && std::exchange(expanded_at[entry.node], id) == kNoEntry) {
        const std::span<const NodeId> pairs = graph.items(file.sections);
        for (std::size_t i = pairs.size(); i > 0; i -= 2) {
          pending.push_back(
              {{.segment = Segment::special(graph.bytes(pairs[i - 2])), .node = pairs[i - 1], .parent = id},
               next.depth + 1,
               next.path_bytes});
        }
      }
      entry.node = file.root;
    }
    const NodeId node = entry.node;
    if (is_tensor(id) && (path_bytes += next.path_bytes) > kMaxPathBytes) {
      fail_limit(document.name,
                 text("the paths of its tensors take more than {}", human_size(kMaxPathBytes)));
    }
    if (!has_contents(graph, node)) continue;
    entries_[id].same_as = expanded_at[node];
    if (expanded_at[node] != kNoEntry) continue;
    if (next.depth >= kMaxNesting) {
      fail_limit(document.name,
                 text("its values are nested more than {} deep", counted(kMaxNesting, "level")));
    }
    expanded_at[node] = id;
    std::vector<Entry>& children = lister.list(node, !shares_state(graph, node, expanded_at));
    for (const NodeId dict : lister.inlined()) expanded_at[dict] = id;
    if (entries_.size() + pending.size() + children.size() > kMaxNodes) {
      fail_limit(document.name, text("it has more than {}", counted(kMaxNodes, "path")));
    }
    for (auto child = children.rbegin(); child != children.rend(); ++child) {
      child->parent = id;
      pending.push_back({*child, next.depth + 1, next.path_bytes + child->segment.text.size() + 2});
    }
  }

  for (EntryId id = size(); id-- > 0;) {
    Entry& entry = entries_[id];
    entry.end = std::max(entry.end, id + 1);
    if (id > 0) entries_[entry.parent].end = std::max(entries_[entry.parent].end, entry.end);
  }
}

bool Outline::is_tensor(EntryId id) const {
  const Kind kind = document_->graph.kind(entries_[id].node);
  return kind == Kind::tensor || kind == Kind::storage;
}

std::vector<EntryId> Outline::children(EntryId id) const {
  std::vector<EntryId> found;
  for (EntryId child = id + 1; child < entries_[id].end; child = entries_[child].end) found.push_back(child);
  return found;
}

std::string Outline::path(EntryId id) const {
  std::vector<const Segment*> upwards;
  for (; id != 0; id = entries_[id].parent) upwards.push_back(&entries_[id].segment);
  return path_text(upwards);
}

std::vector<std::vector<std::string>> paths_using(const Outline& outline,
                                                  std::span<const StorageId> storages) {
  std::vector<std::vector<std::string>> paths(storages.size());
  std::unordered_map<StorageId, std::size_t> positions;
  for (std::size_t i = 0; i < storages.size(); ++i) positions.emplace(storages[i], i);
  const Document& document = outline.document();
  for (EntryId id = 0; id < outline.size(); ++id) {
    for (StorageId storage : storages_of(document.graph, outline[id].node)) {
      for (; storage != kNoStorage; storage = document.storages[storage].gathered_from) {
        const auto found = positions.find(storage);
        if (found != positions.end()) paths[found->second].push_back(outline.path(id));
      }
    }
  }
  return paths;
}

}  // namespace ferry::detail
