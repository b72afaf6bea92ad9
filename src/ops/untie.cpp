#include "ops/untie.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/text.h"
#include "graph/values.h"
#include "ops/compact.h"
#include "ops/replace_value.h"

namespace ferry::detail {
namespace {

bool views_a_storage(const Graph& graph, NodeId node) {
  return graph.is(node, Kind::tensor) && graph.tensor(node).storage != kNoStorage;
}

}  // namespace

void separate_tensor_objects(Document& document, Transaction& transaction) {
  Graph& graph = document.graph;
  const Outline outline(document, {});
  std::vector<bool> has_key(graph.size());
  for (EntryId id = 0; id < outline.size(); ++id) {
    const NodeId node = outline[id].node;
    if (outline[id].slot != Entry::Slot::value || !views_a_storage(graph, node)) continue;
    if (has_key[node])
      replace_value(document, outline, id, graph.add_tensor(graph.tensor(node)), transaction);
    has_key[node] = true;
  }
}

void separate_storages(Document& document, const Outline& outline, Transaction& transaction,
                       EditReport& report) {
  Graph& graph = document.graph;
  std::map<StorageId, std::set<NodeId>> users;
  for (EntryId id = 0; id < outline.size(); ++id) {
    for (const StorageId storage : storages_of(graph, outline[id].node))
      users[storage].insert(outline[id].node);
  }
  for (const auto& [id, nodes] : users) {
    if (nodes.size() == 1) continue;
    const std::uint64_t size = document.storages[id].blob.size();
    const auto can_leave = [&, storage = id](NodeId node) {
      return views_a_storage(graph, node) && graph.tensor(node).storage == storage;
    };
    // One user keeps the storage: one that cannot leave it, or else the first that needs all of it.
    bool is_kept = !std::ranges::all_of(nodes, can_leave);
    for (const NodeId node : nodes) {
      if (!can_leave(node)) continue;
      if (value_bytes(document, node) == size && !std::exchange(is_kept, true)) continue;
      transaction.assign(graph.tensor(node), with_own_storage(document, node));
      ++report.untied_tensors;
    }
  }
}

void review_untying(const Document& document, EditReport& report) {
  const Outline outline(document, {});
  const Graph& graph = document.graph;
  // A container's tensors are listed once, so a second path to it counts if there is a tensor below the
  // first.
  std::vector<EntryId> tensors_before(outline.size() + 1);
  for (EntryId id = 0; id < outline.size(); ++id)
    tensors_before[id + 1] = tensors_before[id] + (outline.is_tensor(id) ? 1 : 0);
  std::vector<bool> is_used(document.storages.size());
  std::vector<std::string> paths;
  for (EntryId id = 0; id < outline.size(); ++id) {
    const EntryId first = outline[id].same_as;
    bool is_shared = first != kNoEntry && outline[first].end <= id &&
                     tensors_before[outline[first].end] > tensors_before[first];
    const std::vector<StorageId> storages = storages_of(graph, outline[id].node);
    if (!storages.empty()) {
      is_shared = is_shared || is_used[storages.front()];
      is_used[storages.front()] = true;
    }
    if (is_shared) paths.push_back(outline.path(id));
  }
  if (!paths.empty()) {
    report.warnings.push_back(
        text("Memory is still shared with an earlier path at {}. Untying does not copy a whole container, a "
             "tensor "
             "object that is not under a key, or a sparse, nested or wrapper tensor.",
             listed(paths)));
  } else if (report.untied_tensors == 0) {
    report.warnings.push_back(
        text("No tensors of {} share memory, so untying changes nothing.", document.name));
  }
}

}  // namespace ferry::detail
