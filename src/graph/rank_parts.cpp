#include "graph/rank_parts.h"

#include <algorithm>
#include <unordered_set>

#include "base/fail.h"
#include "base/unexamined.h"
#include "graph/children.h"
#include "graph/outline.h"
#include "graph/values.h"

namespace ferry::detail {
namespace {

/// Looks into the attributes that PyTorch pickles. Each method takes and may return kNoNode.
class DistributedTensors {
 public:
  explicit DistributedTensors(const Graph& graph) : graph_(graph) {}

  [[nodiscard]] NodeId local_tensor(NodeId node) const {
    const NodeId local = is_instance(node, "DTensor") ? attribute(node, "_local_tensor") : kNoNode;
    return graph_.is(local, Kind::tensor) ? local : kNoNode;
  }

  [[nodiscard]] bool is_partial(NodeId node) const {
    if (is_instance(node, "ShardedTensor")) {
      const std::span<const NodeId> state = sequence(graph_.tensor(node).state);
      return state.size() > 1 &&
             sequence(state[0]).size() < sequence(attribute(state[1], "shards_metadata")).size();
    }
    const NodeId local = local_tensor(node);
    if (local == kNoNode) return false;
    const auto awaits_reduction = [&](NodeId placement) {
      return graph_.is(placement, Kind::object) && class_name(graph_, placement).ends_with("Partial");
    };
    return element_count(graph_.tensor(local).shape) != element_count(graph_.tensor(node).shape) ||
           std::ranges::any_of(sequence(attribute(attribute(node, "_spec"), "placements")), awaits_reduction);
  }

  /// Returns the rank that saved a partial tensor, if the file tells.
  [[nodiscard]] std::optional<std::int64_t> saving_rank(NodeId node) const {
    if (is_instance(node, "ShardedTensor")) {
      const std::span<const NodeId> state = sequence(graph_.tensor(node).state);
      return state.size() > 2 ? number(attribute(state[2], "global_rank")) : std::nullopt;
    }
    const NodeId mesh = attribute(attribute(node, "_spec"), "mesh");
    if (const std::optional<std::int64_t> rank = number(attribute(mesh, "_rank"))) return rank;
    // Older versions record the mesh's ranks, and the coordinate of the one that saved.
    const NodeId grid = attribute(mesh, "mesh");
    const std::span<const NodeId> ranks = sequence(attribute(mesh, "_flatten_mesh_list"));
    const std::span<const NodeId> coordinate = sequence(attribute(mesh, "_coordinate_on_dim"));
    if (!graph_.is(grid, Kind::tensor) || graph_.tensor(grid).shape.size() != coordinate.size())
      return std::nullopt;
    std::uint64_t position = 0;
    for (std::size_t d = 0; d < coordinate.size(); ++d) {
      position = position * static_cast<std::uint64_t>(graph_.tensor(grid).shape[d]) +
                 static_cast<std::uint64_t>(number(coordinate[d]).value_or(0));
    }
    return position < ranks.size() ? number(ranks[position]) : std::nullopt;
  }

 private:
  [[nodiscard]] bool is_instance(NodeId node, std::string_view name) const {
    if (!graph_.is(node, Kind::tensor)) return false;
    const NodeId type = graph_.tensor(node).subclass;
    return graph_.is(type, Kind::global) && graph_.global_name(type) == name &&
           graph_.global_module(type).starts_with("torch.distributed.");
  }

  [[nodiscard]] NodeId attribute(NodeId node, std::string_view name) const {
    const NodeId state = graph_.is(node, Kind::tensor)   ? graph_.tensor(node).state
                         : graph_.is(node, Kind::object) ? graph_.object(node).state
                                                         : kNoNode;
    if (state == kNoNode) return kNoNode;
    for (const NodeId dict : attribute_dicts(graph_, state)) {
      if (const NodeId value = graph_.find(dict, name); value != kNoNode) return value;
    }
    return kNoNode;
  }

  [[nodiscard]] std::span<const NodeId> sequence(NodeId node) const {
    return graph_.is(node, Kind::tuple) || graph_.is(node, Kind::list) ? graph_.items(node)
                                                                       : std::span<const NodeId>();
  }

  [[nodiscard]] std::optional<std::int64_t> number(NodeId node) const {
    return graph_.is(node, Kind::integer) ? std::optional(graph_.integer(node)) : std::nullopt;
  }

  const Graph& graph_;
};

/// Returns the paths of the partial tensors, without those that `own_rank` may have saved.
std::vector<std::string> foreign_parts(const Document& document, std::optional<std::int64_t> own_rank) {
  const DistributedTensors tensors(document.graph);
  std::unordered_set<NodeId> nodes;
  for (NodeId node = 0; node < document.graph.size(); ++node) {
    if (document.graph.kind(node) != Kind::tensor || !tensors.is_partial(node)) continue;
    if (!own_rank || tensors.saving_rank(node).value_or(*own_rank) != *own_rank) nodes.insert(node);
  }
  std::vector<std::string> paths;
  if (nodes.empty()) return paths;
  const Outline outline(document, {});
  for (EntryId id = 0; id < outline.size(); ++id) {
    if (nodes.contains(outline[id].node)) paths.push_back(outline.path(id));
  }
  return paths;
}

}  // namespace

std::vector<std::string> partial_tensors(const Document& document) {
  return foreign_parts(document, std::nullopt);
}

void refuse_rank_parts(const Document& document, std::optional<std::int64_t> own_rank) {
  const std::vector<std::string> paths = foreign_parts(document, own_rank);
  if (paths.empty()) return;
  fail(
      ErrorKind::mismatch,
      rank_part_clause(document.name, paths) +
          (own_rank ? text(", and this is another rank ({}).", *own_rank) : ", which is not the whole."),
      "Save the whole state with tensorferry.distributed.save, called on every rank.\n"
      "If each rank has saved a file like this, call ferry.load or ferry.load_into on each rank with its own "
      "file, and then save that way.\n"
      "To look at the shard itself, call ferry.load with unknown=\"placeholder\".");
}

void unwrap_whole_dtensors(Document& document) {
  Graph& graph = document.graph;
  const DistributedTensors tensors(graph);
  for (NodeId node = 0; node < graph.size(); ++node) {
    const NodeId local = tensors.local_tensor(node);
    if (local != kNoNode && !tensors.is_partial(node)) graph.tensor(node) = graph.tensor(local);
  }
}

}  // namespace ferry::detail
