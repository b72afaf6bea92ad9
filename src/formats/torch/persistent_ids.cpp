#include "formats/torch/persistent_ids.h"

#include "base/dtype_table.h"
#include "base/fail.h"
#include "base/flat_map.h"
#include "base/limits.h"
#include "graph/values.h"

namespace ferry::detail {
namespace {

constexpr std::size_t kLongestTag = 256;

class Resolver {
 public:
  Resolver(Document& document, std::size_t count)
      : document_(document), graph_(document.graph), by_key_(count) {
    declared_.storages.reserve(count);
  }

  NodeId resolve(NodeId id) {
    const std::span<const NodeId> fields =
        graph_.is(id, Kind::tuple) ? graph_.items(id) : std::span<NodeId>();
    // The id ("module", class, source file, source text) stands for the class. PyTorch uses the source only
    // to warn that it has changed.
    if (fields.size() >= 2 && graph_.is_string(fields[0], "module") && graph_.is(fields[1], Kind::global)) {
      return graph_.add_bytes(Kind::global, graph_.bytes(fields[1]));
    }
    if (fields.empty() || !graph_.is_string(fields[0], "storage")) {
      fail(ErrorKind::format, text("{} refers to an object that is stored outside it.", document_.name),
           "It was written with a custom pickler. Load it with that program, and save it with torch.save.");
    }
    // The id is ("storage", class, key, location, element count). The legacy format adds a view or None.
    if (fields.size() < 5 || fields.size() > 6) malformed();
    StorageRef storage{.dtype = dtype_of(fields[1])};
    const std::uint64_t width = item_size(storage.dtype.value_or(DType::uint8));
    storage.id = declare(fields[2], fields[3], bytes_of(fields[4], width), width);
    if (fields.size() == 6 && fields[5] != Graph::kNone) {
      storage.id = declare_view(storage.id, bytes_of(fields[4], width), fields[5], width);
    }
    return graph_.add_storage(storage);
  }

  Declarations take() { return std::move(declared_); }

 private:
  [[noreturn]] void malformed() const {
    fail_damaged(document_.name, "it describes a storage in a malformed way");
  }

  std::optional<DType> dtype_of(NodeId storage_class) const {
    if (!graph_.is(storage_class, Kind::global)) malformed();
    const std::string_view name = graph_.global_name(storage_class);
    if (const std::optional<DType> dtype = find_dtype(&DTypeFacts::storage_class, name)) return dtype;
    if (name == "UntypedStorage" || name == "_UntypedStorage") return std::nullopt;
    fail(
        ErrorKind::format,
        text("{} holds a storage of the unknown type {}.", document_.name, class_name(graph_, storage_class)),
        "If a newer PyTorch wrote it, update tensorferry.");
  }

  std::uint64_t bytes_of(NodeId count, std::uint64_t width) const {
    if (!graph_.is(count, Kind::integer) || graph_.integer(count) < 0) malformed();
    const auto bytes = multiply_add(graph_.integer(count), static_cast<std::int64_t>(width));
    if (!bytes) malformed();
    return static_cast<std::uint64_t>(*bytes);
  }

  StorageId declare(NodeId key_node, NodeId location, std::uint64_t nbytes, std::uint64_t width) {
    std::optional<std::string> key = storage_key(graph_, key_node);
    if (!key || !graph_.is(location, Kind::string) || graph_.bytes(location).size() > kLongestTag)
      malformed();
    const auto [known, added] = by_key_.try_emplace(*key, kNoStorage);
    if (added) {
      *known = document_.add_storage({.device = Device::from_tag(graph_.bytes(location))});
      declared_.storages.push_back({std::move(*key), *known, nbytes, width});
    }
    return *known;
  }

  /// `view` is (key, offset, element count).
  StorageId declare_view(StorageId base, std::uint64_t base_bytes, NodeId view, std::uint64_t width) {
    if (!graph_.is(view, Kind::tuple) || graph_.items(view).size() != 3) malformed();
    const Extent range{bytes_of(graph_.items(view)[1], width), bytes_of(graph_.items(view)[2], width)};
    if (range.offset + range.size > base_bytes) malformed();
    const StorageId id = document_.add_storage({.device = document_.storages[base].device, .part_of = base});
    declared_.views[id] = {base, range};
    return id;
  }

  Document& document_;
  Graph& graph_;
  FlatMap<std::string, StorageId> by_key_;
  Declarations declared_;
};

}  // namespace

std::optional<std::string> storage_key(const Graph& graph, NodeId node) {
  if (graph.is(node, Kind::integer)) return std::to_string(graph.integer(node));
  if (graph.is(node, Kind::string) && graph.bytes(node).size() <= kLongestTag)
    return std::string(graph.bytes(node));
  return std::nullopt;
}

Declarations resolve_persistent_ids(Document& document, NodeId first) {
  Graph& graph = document.graph;
  std::vector<NodeId> ids;
  for (NodeId node = first; node < graph.size(); ++node) {
    if (graph.kind(node) == Kind::persistent) ids.push_back(node);
  }
  Resolver resolver(document, ids.size());
  for (const NodeId node : ids) graph.replace(node, resolver.resolve(graph.items(node).front()));
  return resolver.take();
}

}  // namespace ferry::detail
