#include "ops/compact.h"

#include <algorithm>
#include <map>

#include "base/dtype_table.h"
#include "graph/values.h"
#include "io/gather.h"

namespace ferry::detail {
namespace {

/// Views whose ranges overlap, and so have to be moved as one.
struct Cluster {
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
  std::vector<Tensor*> views{};
};

std::uint64_t round_up(std::uint64_t value, std::uint64_t unit) { return (value + unit - 1) / unit * unit; }

bool same_view(const Tensor& a, const Tensor& b) {
  return a.dtype == b.dtype && a.offset == b.offset && std::ranges::equal(a.shape, b.shape) &&
         std::ranges::equal(a.strides, b.strides);
}

/// Ranges start and end on multiples of `unit`, so that every offset stays a whole number of elements.
std::vector<Cluster> find_clusters(std::vector<Tensor*> views, std::uint64_t unit,
                                   std::uint64_t storage_bytes) {
  std::erase_if(views, [](const Tensor* view) { return element_count(view->shape) == 0; });
  std::ranges::sort(views, {}, [](const Tensor* view) { return viewed_bytes(*view).offset; });
  std::vector<Cluster> clusters;
  for (Tensor* view : views) {
    const Extent range = viewed_bytes(*view);
    const std::uint64_t begin = range.offset / unit * unit;
    if (clusters.empty() || begin >= clusters.back().end) clusters.push_back({.begin = begin});
    Cluster& cluster = clusters.back();
    cluster.end = std::max(cluster.end, std::min(round_up(range.offset + range.size, unit), storage_bytes));
    cluster.views.push_back(view);
  }
  return clusters;
}

/// The shape of what a view really holds: a broadcast dimension has one element.
std::vector<std::int64_t> distinct_shape(const Tensor& view) {
  std::vector<std::int64_t> shape(view.shape.begin(), view.shape.end());
  for (std::size_t i = 0; i < shape.size(); ++i) {
    if (view.strides[i] == 0) shape[i] = 1;
  }
  return shape;
}

std::uint64_t piece_bytes(const GatherPiece& piece) { return element_count(piece.shape) * piece.item_size; }

/// A lone strided view, such as a column, is packed. Otherwise the cluster's whole range is copied.
GatherPiece choose_piece(const Cluster& cluster, bool& packed) {
  const Tensor& first = *cluster.views.front();
  GatherPiece piece{.in_offset = viewed_bytes(first).offset,
                    .item_size = item_size(first.dtype),
                    .shape = distinct_shape(first),
                    .strides = {first.strides.begin(), first.strides.end()}};
  packed = piece_bytes(piece) < viewed_bytes(first).size &&
           std::ranges::all_of(cluster.views, [&](const Tensor* view) { return same_view(*view, first); });
  if (packed) return piece;
  return {.in_offset = cluster.begin,
          .shape = {static_cast<std::int64_t>(cluster.end - cluster.begin)},
          .strides = {1}};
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

void compact(Document& document, StorageId id, const std::vector<Tensor*>& views, EditReport& report) {
  Storage storage = document.storages[id];
  std::uint64_t unit = 1;
  for (const Tensor* view : views) unit = std::max<std::uint64_t>(unit, item_size(view->dtype));
  const std::vector<Cluster> clusters = find_clusters(views, unit, storage.blob.size());

  std::vector<GatherPiece> pieces;
  std::vector<bool> packed;
  std::uint64_t size = 0;
  for (const Cluster& cluster : clusters) {
    bool is_packed = false;
    pieces.push_back(choose_piece(cluster, is_packed));
    packed.push_back(is_packed);
    pieces.back().out_offset = size;
    size = round_up(size + piece_bytes(pieces.back()), unit);
  }
  if (size >= storage.blob.size()) return;

  ++report.compacted_storages;
  report.compacted_nbytes += storage.blob.size() - size;
  storage.blob = {.source = gather_source(storage.blob, pieces, size), .stored_size = size};
  storage.gathered_from = id;
  const StorageId compacted = document.add_storage(std::move(storage));
  for (std::size_t i = 0; i < clusters.size(); ++i) {
    for (Tensor* view : clusters[i].views) repoint(document.graph, *view, pieces[i], packed[i]);
  }
  for (Tensor* view : views) {
    view->storage = compacted;
    if (element_count(view->shape) == 0) view->offset = 0;
  }
}

}  // namespace

void compact_storages(Document& document, EditReport& report) {
  Graph& graph = document.graph;
  std::map<StorageId, std::vector<Tensor*>> views;
  std::vector<StorageId> needed_whole;
  for (const NodeId node : reachable_nodes(document)) {
    if (graph.is(node, Kind::storage)) needed_whole.push_back(graph.storage(node).id);
    if (!graph.is(node, Kind::tensor)) continue;
    Tensor& tensor = graph.tensor(node);
    if (tensor.storage != kNoStorage) views[tensor.storage].push_back(&tensor);
    // Packed quantized elements share bytes, and a nested tensor's offsets count from its storage's start.
    if (tensor.kind == TensorKind::nested ||
        (tensor.storage != kNoStorage && facts(tensor.dtype).per_byte > 1)) {
      for (const StorageId id : storages_of(graph, node)) needed_whole.push_back(id);
    }
  }
  for (const StorageId id : needed_whole) views.erase(id);
  for (const auto& [id, tensors] : views) compact(document, id, tensors, report);
}

}  // namespace ferry::detail
