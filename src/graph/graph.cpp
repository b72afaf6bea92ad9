#include "graph/graph.h"

#include <algorithm>
#include <string>

namespace ferry::detail {
namespace {

constexpr std::size_t kFirstArenaBlock = 64 << 10;
constexpr std::size_t kManyNodes = 1 << 20;

template <typename T>
T* allocate(std::pmr::memory_resource& arena, std::size_t count) {
  return static_cast<T*>(arena.allocate(std::max<std::size_t>(count * sizeof(T), 1), alignof(T)));
}

}  // namespace

Graph::Graph() : arena_(std::make_unique<std::pmr::monotonic_buffer_resource>(kFirstArenaBlock)) {
  add_scalar(Kind::none, 0);
  add_scalar(Kind::boolean, 0);
  add_scalar(Kind::boolean, 1);
  add_container(Kind::tuple);
}

Graph Graph::overlay() const {
  Graph graph;
  graph.nodes_ = nodes_;
  return graph;
}

NodeId Graph::add_scalar(Kind kind, std::int64_t value) {
  // If the array only doubled, half the time to build a large graph would go into copying it. Capacity that
  // stays unused costs only address space.
  if (nodes_.size() == nodes_.capacity() && nodes_.size() >= kManyNodes) nodes_.reserve(5 * nodes_.size());
  nodes_.push_back({kind, 0, 0, {value}});
  return static_cast<NodeId>(nodes_.size() - 1);
}

template <typename T>
NodeId Graph::add_copy(Kind kind, std::span<const T> values) {
  T* copy = allocate<T>(*arena_, values.size());
  std::uninitialized_copy(values.begin(), values.end(), copy);
  const NodeId id = add_scalar(kind, 0);
  nodes_[id].size = static_cast<std::uint32_t>(values.size());
  nodes_[id].pointer = copy;
  return id;
}

NodeId Graph::add_integer(std::int64_t value) { return add_scalar(Kind::integer, value); }
NodeId Graph::add_real(double value) { return add_scalar(Kind::real, std::bit_cast<std::int64_t>(value)); }
NodeId Graph::add_bytes(Kind kind, std::string_view bytes) { return add_copy<char>(kind, bytes); }
NodeId Graph::add_container(Kind kind, std::span<const NodeId> items) { return add_copy(kind, items); }
NodeId Graph::add_object(const Object& object) { return add_copy<Object>(Kind::object, {&object, 1}); }
NodeId Graph::add_extent(Extent extent) { return add_copy<Extent>(Kind::extent, {&extent, 1}); }
NodeId Graph::add_file(const FileRef& file) { return add_copy<FileRef>(Kind::file, {&file, 1}); }
NodeId Graph::add_storage(StorageRef storage) { return add_copy<StorageRef>(Kind::storage, {&storage, 1}); }
NodeId Graph::add_tensor(const Tensor& tensor) { return add_copy<Tensor>(Kind::tensor, {&tensor, 1}); }

NodeId Graph::add_global(std::string_view module, std::string_view name) {
  return add_bytes(Kind::global, std::string(module).append("\n").append(name));
}

Dims Graph::keep(Dims dims) {
  auto* copy = allocate<std::int64_t>(*arena_, dims.size());
  std::ranges::copy(dims, copy);
  return {copy, dims.size()};
}

void Graph::append(NodeId container, std::span<const NodeId> items) {
  Node& node = nodes_[container];
  const std::size_t needed = node.size + items.size();
  const std::size_t capacity = node.capacity_log2 == 0 ? node.size : std::size_t{1} << node.capacity_log2;
  if (needed > capacity) {
    // Most containers are filled in one step, so the first array has no spare capacity.
    const std::size_t room = node.size == 0 ? needed : std::bit_ceil(needed);
    auto* grown = allocate<NodeId>(*arena_, room);
    std::copy_n(payload<NodeId>(container), node.size, grown);
    node.capacity_log2 = node.size == 0 ? 0 : static_cast<std::uint8_t>(std::countr_zero(room));
    node.pointer = grown;
  }
  std::ranges::copy(items, payload<NodeId>(container) + node.size);
  node.size = static_cast<std::uint32_t>(needed);
}

std::string_view Graph::global_module(NodeId id) const { return bytes(id).substr(0, bytes(id).find('\n')); }
std::string_view Graph::global_name(NodeId id) const { return bytes(id).substr(bytes(id).find('\n') + 1); }

bool Graph::is_global(NodeId id, std::string_view module, std::string_view name) const {
  if (!is(id, Kind::global)) return false;
  const std::string_view full = bytes(id);
  return full.size() == module.size() + 1 + name.size() && full[module.size()] == '\n' &&
         full.ends_with(name) && full.starts_with(module);
}

NodeId Graph::mapping(NodeId id) const {
  if (is(id, Kind::dict)) return id;
  return is(id, Kind::object) ? object(id).pairs : kNoNode;
}

NodeId Graph::find(NodeId id, std::string_view key) const {
  const NodeId dict = mapping(id);
  if (dict == kNoNode) return kNoNode;
  const std::span<const NodeId> pairs = items(dict);
  for (std::size_t i = 0; i < pairs.size(); i += 2) {
    if (is_string(pairs[i], key)) return pairs[i + 1];
  }
  return kNoNode;
}

void Graph::references(NodeId id, std::vector<NodeId>& out) const {
  const auto add = [&out](std::initializer_list<NodeId> fields) {
    for (const NodeId field : fields) {
      if (field != kNoNode) out.push_back(field);
    }
  };
  switch (kind(id)) {
    case Kind::tuple:
    case Kind::list:
    case Kind::set:
    case Kind::frozenset:
    case Kind::dict:
    case Kind::persistent: out.insert(out.end(), items(id).begin(), items(id).end()); break;
    case Kind::object: {
      const Object& o = object(id);
      add({o.callable, o.args, o.kwargs, o.items, o.pairs, o.setter, o.state});
      break;
    }
    case Kind::file: add({file(id).root, file(id).sections}); break;
    case Kind::tensor: {
      const Tensor& t = tensor(id);
      add({t.rebuild, t.subclass, t.parts, t.hooks, t.backend_metadata, t.state});
      break;
    }
    default: break;
  }
}

}  // namespace ferry::detail
