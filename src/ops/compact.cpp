#include "ops/compact.h"

#include <algorithm>
#include <map>

#include "base/dtype_table.h"
#include "graph/program.h"
#include "graph/values.h"
#include "io/buffer.h"
#include "io/sources/gather.h"

namespace ferry::detail {
namespace {

/// A cluster is a group of views whose byte ranges overlap, and which therefore have to be moved together.
struct Cluster {
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
  std::vector<NodeId> views{};
  bool packed = false;
};

bool same_view(const Tensor& a, const Tensor& b) {
  return a.dtype == b.dtype && a.offset == b.offset && std::ranges::equal(a.shape, b.shape) &&
         std::ranges::equal(a.strides, b.strides);
}

/// Ranges start and end on multiples of `unit`, so that every offset stays a whole number of elements.
std::vector<Cluster> find_clusters(const Graph& graph, std::vector<NodeId> views, std::uint64_t unit,
                                   std::uint64_t storage_bytes) {
  std::erase_if(views, [&](NodeId view) { return element_count(graph.tensor(view).shape) == 0; });
  std::ranges::sort(views, {}, [&](NodeId view) { return viewed_bytes(graph.tensor(view)).offset; });
  std::vector<Cluster> clusters;
  for (const NodeId view : views) {
    const Extent range = viewed_bytes(graph.tensor(view));
    const std::uint64_t begin = range.offset / unit * unit;
    if (clusters.empty() || begin >= clusters.back().end) clusters.push_back({.begin = begin});
    Cluster& cluster = clusters.back();
    cluster.end = std::max(cluster.end,
                           std::min<std::uint64_t>(round_up(range.offset + range.size, unit), storage_bytes));
    cluster.views.push_back(view);
  }
  return clusters;
}

/// Returns a view's shape with 1 for each broadcast dimension, which stores only one element.
std::vector<std::int64_t> distinct_shape(const Tensor& view) {
  std::vector<std::int64_t> shape(view.shape.begin(), view.shape.end());
  for (std::size_t i = 0; i < shape.size(); ++i) {
    if (view.strides[i] == 0) shape[i] = 1;
  }
  return shape;
}

std::uint64_t piece_bytes(const GatherPiece& piece) { return element_count(piece.shape) * piece.item_size; }

/// Describes the bytes of a storage that compaction keeps.
struct CompactionPlan {
  std::vector<Cluster> clusters;
  std::vector<GatherPiece> pieces{};  ///< There is one piece for each cluster.
  std::uint64_t size = 0;
};

/// Chooses the bytes to copy. A strided view that overlaps no other, such as a column, is packed. Otherwise
/// the cluster's whole range is copied.
GatherPiece choose_piece(const Graph& graph, Cluster& cluster) {
  const Tensor& first = graph.tensor(cluster.views.front());
  GatherPiece piece{.in_offset = viewed_bytes(first).offset,
                    .item_size = item_size(first.dtype),
                    .shape = distinct_shape(first),
                    .strides = {first.strides.begin(), first.strides.end()}};
  cluster.packed =
      piece_bytes(piece) < viewed_bytes(first).size &&
      std::ranges::all_of(cluster.views, [&](NodeId view) { return same_view(graph.tensor(view), first); });
  if (cluster.packed) return piece;
  return {.in_offset = cluster.begin,
          .shape = {static_cast<std::int64_t>(cluster.end - cluster.begin)},
          .strides = {1}};
}

CompactionPlan plan_compaction(const Document& document, StorageId id, const std::vector<NodeId>& views) {
  const Graph& graph = document.graph;
  std::uint64_t unit = 1;
  for (const NodeId view : views) unit = std::max<std::uint64_t>(unit, item_size(graph.tensor(view).dtype));
  CompactionPlan plan{find_clusters(graph, views, unit, document.storages[id].blob.size())};
  for (Cluster& cluster : plan.clusters) {
    GatherPiece& piece = plan.pieces.emplace_back(choose_piece(graph, cluster));
    piece.out_offset = plan.size;
    plan.size = round_up(plan.size + piece_bytes(piece), unit);
  }
  return plan;
}

void repoint(Graph& graph, Tensor& view, const GatherPiece& piece, bool packed) {
  const std::uint64_t within = packed ? 0 : viewed_bytes(view).offset - piece.in_offset;
  view.offset = static_cast<std::int64_t>((piece.out_offset + within) / item_size(view.dtype));
  if (!packed) return;
  std::vector<std::int64_t> strides = contiguous_strides(piece.shape);
  for (std::size_t i = 0; i < strides.size(); ++i) {
    if (view.strides[i] == 0) strides[i] = 0;
  }
  view.strides = graph.keep(strides);
}

void compact(Document& document, StorageId id, const std::vector<NodeId>& views, EditReport& report) {
  Graph& graph = document.graph;
  const CompactionPlan plan = plan_compaction(document, id, views);
  Storage storage = document.storages[id];
  if (plan.size >= storage.blob.size()) return;

  ++report.compacted_storages;
  report.compacted_nbytes += storage.blob.size() - plan.size;
  storage.blob = {.source = gather_source(storage.blob, plan.pieces, plan.size), .stored_size = plan.size};
  storage.gathered_from = id;
  const StorageId compacted = document.add_storage(std::move(storage));
  for (std::size_t i = 0; i < plan.clusters.size(); ++i) {
    const Cluster& cluster = plan.clusters[i];
    for (const NodeId view : cluster.views)
      repoint(graph, graph.tensor(view), plan.pieces[i], cluster.packed);
  }
  for (const NodeId node : views) {
    Tensor& view = graph.tensor(node);
    view.storage = compacted;
    if (element_count(view.shape) == 0) view.offset = 0;
  }
}

/// Returns the storages that might shrink, each with the tensors that view it.
std::map<StorageId, std::vector<NodeId>> find_views(const Document& document) {
  const Graph& graph = document.graph;
  std::vector<bool> needed_whole(document.storages.size());
  std::vector<NodeId> tensors;
  for (const NodeId node : reachable_nodes(document)) {
    if (graph.is(node, Kind::storage)) needed_whole[graph.storage(node).id] = true;
    if (!graph.is(node, Kind::tensor)) continue;
    const Tensor& tensor = graph.tensor(node);
    const bool is_view = tensor.storage != kNoStorage;
    if (is_view) tensors.push_back(node);
    const bool fills = is_view && is_contiguous(tensor) &&
                       viewed_bytes(tensor).size == document.storages[tensor.storage].blob.size();
    if (fills) needed_whole[tensor.storage] = true;
    // Packed quantized elements share bytes, and a nested tensor's offsets count from its storage's start.
    if (tensor.kind == TensorKind::nested || (is_view && facts(tensor.dtype).per_byte > 1)) {
      for (const StorageId id : storages_of(graph, node)) needed_whole[id] = true;
    }
  }
  // A program that is held as bytes could not be written again with other storages.
  for (const Document* file : programs_in(document)) {
    if (file == &document) continue;
    for (const ProgramRecord& record : file->program->records) {
      if (record.storage != kNoStorage) needed_whole[record.storage] = true;
    }
  }
  std::map<StorageId, std::vector<NodeId>> views;
  for (const NodeId node : tensors) {
    if (const StorageId id = graph.tensor(node).storage; !needed_whole[id]) views[id].push_back(node);
  }
  return views;
}

}  // namespace

void compact_storages(Document& document, EditReport& report) {
  for (const auto& [id, views] : find_views(document)) compact(document, id, views, report);
}

Tensor with_own_storage(Document& document, NodeId view) {
  Graph& graph = document.graph;
  const NodeId copy = graph.add_tensor(graph.tensor(view));
  Tensor& tensor = graph.tensor(copy);
  const StorageId shared = tensor.storage;
  if (EditReport ignored; facts(tensor.dtype).per_byte == 1) compact(document, shared, {copy}, ignored);
  if (tensor.storage == shared) tensor.storage = document.add_storage(document.storages[shared]);
  return tensor;
}

std::map<StorageId, std::uint64_t> compacted_sizes(const Document& document) {
  std::map<StorageId, std::uint64_t> sizes;
  for (const auto& [id, views] : find_views(document)) sizes[id] = plan_compaction(document, id, views).size;
  return sizes;
}

}  // namespace ferry::detail
