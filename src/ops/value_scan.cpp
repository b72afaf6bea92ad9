#include "ops/value_scan.h"

#include <algorithm>
#include <set>

#include "base/dtype_table.h"
#include "graph/tensor_values.h"
#include "graph/values.h"
#include "inventory/inventory.h"
#include "io/buffer.h"
#include "ops/verify.h"

namespace ferry::detail {
namespace {

/// Overlapping windows may have this many times the bytes of their storage, or else this many bytes.
constexpr std::uint64_t kMostOverlap = 64;
constexpr std::uint64_t kAnyViewBytes = 256 * kMiB;

bool has_floats(DType dtype) { return facts(component_dtype(dtype)).family == Family::floating; }

bool has_real_numbers(DType dtype) {
  const Family family = facts(dtype).family;
  return family == Family::floating || family == Family::integer || family == Family::boolean;
}

std::size_t parts_for(std::uint64_t size) { return size / kObservedInOrder + 2; }

}  // namespace

ValueScan::ValueScan(const Document& document, std::span<const NodeId> nodes, Goal goal)
    : document_(document), goal_(goal), nodes_(nodes.begin(), nodes.end()) {
  for (const NodeId node : nodes) {
    first_use_.push_back(uses_.size());
    add_node(node);
  }
  first_use_.push_back(uses_.size());
  const View* before = nullptr;
  for (const auto& [key, index] : ranges_) {
    View& view = views_[index];
    const bool follows = before != nullptr && before->storage == view.storage;
    view.reach = std::max(view.range.offset + view.range.size, follows ? before->reach : 0);
    before = &view;
  }
}

void ValueScan::add_node(NodeId node) {
  const Graph& graph = document_.graph;
  if (graph.is(node, Kind::storage)) {
    const DType dtype = graph.storage(node).dtype.value_or(DType::uint8);
    const auto count = static_cast<std::int64_t>(value_bytes(document_, node) / item_size(dtype));
    const std::int64_t stride = 1;
    return add_tensor(
        {.dtype = dtype, .shape = {&count, 1}, .strides = {&stride, 1}, .storage = graph.storage(node).id},
        true);
  }
  const Tensor& tensor = graph.tensor(node);
  if (tensor.kind == TensorKind::dense) return add_tensor(tensor, true);
  bool has_values = tensor.kind == TensorKind::quantized;
  for (const NodeId inner : inner_tensors(graph, node)) {
    const bool is_values = !has_values && graph.tensor(inner).dtype == tensor.dtype;
    has_values = has_values || is_values;
    add_tensor(graph.tensor(inner), is_values);
  }
}

void ValueScan::add_tensor(Tensor tensor, bool gives_range) {
  gives_range = gives_range && goal_ == Goal::statistics && has_real_numbers(tensor.dtype);
  if (element_count(tensor.shape) == 0 || (!gives_range && !has_floats(tensor.dtype))) return;
  // The order of the elements does not matter, and a broadcast dimension only repeats them.
  std::uint64_t times = 1;
  std::vector<std::pair<std::int64_t, std::int64_t>> dimensions;
  for (std::size_t i = 0; i < tensor.shape.size(); ++i) {
    if (tensor.strides[i] == 0) times *= static_cast<std::uint64_t>(tensor.shape[i]);
    if (tensor.strides[i] != 0 && tensor.shape[i] > 1)
      dimensions.emplace_back(tensor.strides[i], tensor.shape[i]);
  }
  std::ranges::sort(dimensions, std::greater<>());
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> strides;
  for (const auto& [stride, size] : dimensions) {
    shape.push_back(size);
    strides.push_back(stride);
  }
  tensor = {.dtype = tensor.dtype,
            .shape = shape,
            .strides = strides,
            .offset = tensor.offset,
            .storage = tensor.storage};
  if (is_contiguous(tensor))
    return uses_.push_back(
        {add_range(tensor.storage, tensor.dtype, viewed_bytes(tensor)), times, gives_range});
  tensor.shape = dimensions_.keep(shape);
  tensor.strides = dimensions_.keep(strides);
  uses_.push_back({views_.size(), times, gives_range});
  views_.push_back({.storage = tensor.storage, .dtype = tensor.dtype, .gapped = tensor});
}

std::size_t ValueScan::add_range(StorageId storage, DType dtype, Extent range) {
  const auto [found, is_new] = ranges_.try_emplace({storage, range.offset, range.size, dtype}, views_.size());
  if (is_new) views_.push_back({storage, dtype, range, 0, std::vector<Summary>(parts_for(range.size))});
  return found->second;
}

std::vector<StorageId> ValueScan::storages() const {
  std::vector<StorageId> storages;
  storages.reserve(views_.size());
  for (const View& view : views_) storages.push_back(view.storage);
  std::ranges::sort(storages);
  storages.erase(std::unique(storages.begin(), storages.end()), storages.end());
  return storages;
}

/// The parts are merged in a fixed order, so that the mean does not depend on the threads.
void ValueScan::add_to(View& view, std::uint64_t offset, std::span<const std::byte> bytes) {
  const std::uint64_t begin = std::max(offset, view.range.offset);
  const std::uint64_t end = std::min(offset + bytes.size(), view.range.offset + view.range.size);
  if (begin >= end) return;
  summarize(view.dtype, bytes.subspan(begin - offset, end - begin),
            view.parts[begin / kObservedInOrder - view.range.offset / kObservedInOrder]);
}

void ValueScan::observe(std::size_t storage, std::uint64_t offset, std::span<const std::byte> bytes) {
  if (storage >= document_.storages.size()) return;
  auto next = ranges_.lower_bound({static_cast<StorageId>(storage), offset + bytes.size(), 0, DType{}});
  while (next != ranges_.begin()) {
    View& view = views_[(--next)->second];
    if (view.storage != storage || view.reach <= offset) break;
    add_to(view, offset, bytes);
  }
}

void ValueScan::finish(const Progress& progress) {
  for (View& view : views_) {
    if (!view.gapped) continue;
    view.range = {0, element_count(view.gapped->shape) * item_size(view.dtype)};
    view.is_unread = view.range.size >
                     std::max(kAnyViewBytes, kMostOverlap * document_.storages[view.storage].blob.size());
    if (view.is_unread) continue;
    view.parts.resize(parts_for(view.range.size));
    const Blob values = row_major_values(document_, *view.gapped).blob;
    const auto add = [&](std::size_t, std::uint64_t offset, auto bytes) { add_to(view, offset, bytes); };
    view.is_unread =
        !read_blobs({&values, 1}, {}, {.verify = false, .progress = progress, .observe = add}).empty();
  }
}

std::optional<Statistics> ValueScan::result(std::size_t index) const {
  const Graph& graph = document_.graph;
  const Tensor tensor = graph.is(nodes_[index], Kind::tensor) ? graph.tensor(nodes_[index]) : Tensor();
  if (tensor.kind == TensorKind::meta || tensor.kind == TensorKind::wrapper) return std::nullopt;
  Statistics statistics;
  for (std::size_t i = first_use_[index]; i < first_use_[index + 1]; ++i) {
    const Use& use = uses_[i];
    if (views_[use.view].is_unread) return std::nullopt;
    Summary all;
    for (const Summary& part : views_[use.view].parts) all.merge(part);
    statistics.nans += all.nans * use.times;
    statistics.infinities += all.infinities * use.times;
    if (!use.gives_range || all.finite == 0) continue;
    const double mean =
        std::clamp(static_cast<double>(all.sum / static_cast<long double>(all.finite)), all.min, all.max);
    statistics.min = tensor.negative ? -all.max : all.min;
    statistics.max = tensor.negative ? -all.min : all.max;
    statistics.mean = tensor.negative ? -mean : mean;
  }
  if (tensor.kind != TensorKind::quantized) return statistics;
  // A scale for the whole tensor is a plain number.
  Summary scales;
  for (const NodeId part : graph.items(tensor.parts)) {
    if (graph.is(part, Kind::real)) scales.add(graph.real(part));
  }
  statistics.nans += scales.nans;
  statistics.infinities += scales.infinities;
  return statistics;
}

Summary summarize_array(const Document& document, const NumpyValue& array) {
  Summary summary;
  const Blob blob = numpy_blob(document, array);
  Buffer buffer;
  for (std::uint64_t done = 0; done < blob.size(); done += kMiB) {
    const std::span<std::byte> bytes = buffer.get(std::min<std::uint64_t>(kMiB, blob.size() - done));
    read_range(blob, done, bytes);
    summarize(array.type.dtype.value_or(DType::bits8), bytes, summary);
  }
  return summary;
}

Inventory make_statistics(const Document& document, std::span<const std::string> selectors,
                          const Progress& progress) {
  std::vector<NodeId> nodes;
  Inventory inventory = make_inventory(document, selectors, &nodes);
  ValueScan scan(document, nodes, ValueScan::Goal::statistics);
  const std::vector<StorageId> storages = scan.storages();
  std::set<StorageId> read_in_part;
  for (const StorageId id : storages)
    std::ranges::copy(gathered_inputs(document, id), std::inserter(read_in_part, read_in_part.end()));
  if (!read_in_part.empty())
    require_intact(document, std::vector(read_in_part.begin(), read_in_part.end()), progress);
  const auto observe = [&](std::size_t blob, std::uint64_t offset, std::span<const std::byte> bytes) {
    scan.observe(storages[blob], offset, bytes);
  };
  read_storages(document, storages, blobs_of(document, storages), {},
                {.progress = progress, .observe = observe});
  scan.finish(progress);
  for (std::size_t i = 0; i < nodes.size(); ++i) inventory.tensors[i].statistics = scan.result(i);
  return inventory;
}

}  // namespace ferry::detail
