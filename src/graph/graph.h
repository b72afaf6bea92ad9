// The objects of a checkpoint as inert nodes with identity, so that ties and cycles survive.
#pragma once

#include <bit>
#include <cstdint>
#include <initializer_list>
#include <limits>
#include <memory>
#include <memory_resource>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "tensorferry/dtype.h"
#include "tensorferry/inventory.h"

namespace ferry::detail {

using NodeId = std::uint32_t;
using StorageId = std::uint32_t;
using Dims = std::span<const std::int64_t>;

inline constexpr NodeId kNoNode = std::numeric_limits<NodeId>::max();
inline constexpr StorageId kNoStorage = std::numeric_limits<StorageId>::max();

enum class Kind : std::uint8_t {
  none,
  boolean,
  integer,
  real,
  big_integer,  ///< Beyond int64: bytes() is little-endian two's complement.
  string,       ///< bytes() is UTF-8, perhaps with lone surrogates.
  old_string,   ///< A Python 2 `str` that is not ASCII, whose encoding only the reader can know.
  bytes,
  bytearray,
  global,  ///< A class or function, by name.
  tuple,
  list,
  set,
  frozenset,
  dict,  ///< items() alternates keys and values.
  object,
  persistent,  ///< A persistent id that no format has interpreted yet: items() is the id.
  extent,      ///< Bytes that were left in the file: see PickleOptions::defer_argument_of.
  storage,
  tensor,
};

/// A call that is never made, with what would then be done to its result.
struct Object {
  enum class Call : std::uint8_t {
    reduce,  ///< callable(*args)
    newobj,  ///< callable.__new__(callable, *args, **kwargs)
  };
  Call call = Call::reduce;
  NodeId callable = kNoNode;
  NodeId args = kNoNode;    ///< A tuple.
  NodeId kwargs = kNoNode;  ///< A dict.
  NodeId items = kNoNode;   ///< A list of what is appended. It is no Python object of its own.
  NodeId pairs = kNoNode;   ///< A dict of what is assigned by key. Likewise.
  NodeId state = kNoNode;
  NodeId setter = kNoNode;  ///< If set, `setter(object, state)` takes the place of `__setstate__`.
};

/// A storage as a Python value, outside any tensor.
struct StorageRef {
  StorageId id = kNoStorage;
  std::optional<DType> dtype{};  ///< None for an untyped storage.
};

struct Extent {
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
};

struct Tensor {
  TensorKind kind = TensorKind::dense;
  DType dtype = DType::float32;
  bool requires_grad = false;
  bool parameter = false;
  bool conjugate = false;  ///< With either bit, the stored bytes are not the values.
  bool negative = false;
  bool old_subclass_form = false;  ///< `state` replaces `__dict__`, as in PyTorch 1.8 to 1.10.
  Dims shape{};

  // Dense and quantized tensors view a storage. Meta tensors have only strides.
  Dims strides{};
  std::int64_t offset = 0;  ///< In elements.
  StorageId storage = kNoStorage;

  // Sparse, nested and wrapper tensors stay the call `rebuild(*parts)`. For a quantized tensor `parts` is
  // its quantizer's parameters. Either may hold further tensors: see inner_tensors().
  NodeId rebuild = kNoNode;
  NodeId parts = kNoNode;

  NodeId subclass = kNoNode;          ///< Its class, if it is not a plain tensor or has attributes.
  NodeId state = kNoNode;             ///< Its attributes.
  NodeId hooks = kNoNode;             ///< Backward hooks, which only very old files hold.
  NodeId backend_metadata = kNoNode;  ///< The dict of lazy bits, if a backend has added its own keys to it.
};

/// Nodes are only ever added. Views and references that it returns stay valid while it lives, though a span
/// of items() no longer follows a container that has since grown.
class Graph {
 public:
  static constexpr NodeId kNone = 0;
  static constexpr NodeId kFalse = 1;
  static constexpr NodeId kTrue = 2;
  static constexpr NodeId kEmptyTuple = 3;

  Graph();

  [[nodiscard]] std::size_t size() const { return nodes_.size(); }
  [[nodiscard]] Kind kind(NodeId id) const { return nodes_[id].kind; }
  [[nodiscard]] bool is(NodeId id, Kind kind) const { return id != kNoNode && nodes_[id].kind == kind; }

  /// Room for `count` more nodes. What stays unused costs only address space.
  void reserve(std::size_t count) { nodes_.reserve(nodes_.size() + count); }

  NodeId add_integer(std::int64_t value);
  NodeId add_real(double value);
  /// For the kinds that have bytes(). Copies them.
  NodeId add_bytes(Kind kind, std::string_view bytes);
  NodeId add_string(std::string_view utf8) { return add_bytes(Kind::string, utf8); }
  /// Neither name may hold a newline.
  NodeId add_global(std::string_view module, std::string_view name);
  /// For the kinds that have items().
  NodeId add_container(Kind kind, std::span<const NodeId> items = {});
  NodeId add_tuple(std::initializer_list<NodeId> items) {
    return add_container(Kind::tuple, {items.begin(), items.size()});
  }
  NodeId add_object(const Object& object);
  NodeId add_extent(Extent extent);
  NodeId add_storage(StorageRef storage);
  NodeId add_tensor(const Tensor& tensor);
  /// A copy of `dims` that lives as long as the graph.
  Dims keep(Dims dims);

  /// Everything that refers to `id` now sees the value of `other`, which must not be used again.
  void replace(NodeId id, NodeId other) { nodes_[id] = nodes_[other]; }
  /// For a list, set or dict.
  void append(NodeId container, std::span<const NodeId> items);
  void truncate(NodeId container, std::size_t size) {
    nodes_[container].size = static_cast<std::uint32_t>(size);
  }

  /// For a boolean or an integer.
  [[nodiscard]] std::int64_t integer(NodeId id) const { return nodes_[id].integer; }
  [[nodiscard]] double real(NodeId id) const { return std::bit_cast<double>(nodes_[id].integer); }
  /// For a global this is "module\nname".
  [[nodiscard]] std::string_view bytes(NodeId id) const { return {payload<char>(id), nodes_[id].size}; }
  [[nodiscard]] std::span<const NodeId> items(NodeId id) const {
    return {payload<NodeId>(id), nodes_[id].size};
  }
  [[nodiscard]] std::span<NodeId> items(NodeId id) { return {payload<NodeId>(id), nodes_[id].size}; }
  [[nodiscard]] const Object& object(NodeId id) const { return *payload<Object>(id); }
  [[nodiscard]] Object& object(NodeId id) { return *payload<Object>(id); }
  [[nodiscard]] const Tensor& tensor(NodeId id) const { return *payload<Tensor>(id); }
  [[nodiscard]] Tensor& tensor(NodeId id) { return *payload<Tensor>(id); }
  [[nodiscard]] const StorageRef& storage(NodeId id) const { return *payload<StorageRef>(id); }
  [[nodiscard]] StorageRef& storage(NodeId id) { return *payload<StorageRef>(id); }
  [[nodiscard]] const Extent& extent(NodeId id) const { return *payload<Extent>(id); }

  [[nodiscard]] std::string_view global_module(NodeId id) const;
  [[nodiscard]] std::string_view global_name(NodeId id) const;
  [[nodiscard]] bool is_global(NodeId id, std::string_view module, std::string_view name) const;
  /// True for an object whose callable is that global.
  [[nodiscard]] bool is_call(NodeId id, std::string_view module, std::string_view name) const {
    return is(id, Kind::object) && is_global(object(id).callable, module, name);
  }
  [[nodiscard]] bool is_string(NodeId id, std::string_view value) const {
    return is(id, Kind::string) && bytes(id) == value;
  }

  /// The dict that holds the keys and values of a dict or of an object such as an OrderedDict, or kNoNode.
  [[nodiscard]] NodeId mapping(NodeId id) const;
  /// The value under a string key of mapping(id), or kNoNode.
  [[nodiscard]] NodeId find(NodeId id, std::string_view key) const;

  /// Appends every node that `id` refers to directly, in the order in which a pickle holds them.
  void references(NodeId id, std::vector<NodeId>& out) const;

 private:
  struct Node {
    Kind kind;
    std::uint8_t capacity_log2;  ///< Of a container's array, once it has grown.
    std::uint32_t size;
    union {
      std::int64_t integer;
      void* pointer;
    };
  };

  template <typename T>
  [[nodiscard]] T* payload(NodeId id) const {
    return static_cast<T*>(nodes_[id].pointer);
  }
  template <typename T>
  NodeId add_copy(Kind kind, std::span<const T> values);
  NodeId add_scalar(Kind kind, std::int64_t value);

  std::vector<Node> nodes_;
  std::unique_ptr<std::pmr::monotonic_buffer_resource> arena_;
};

}  // namespace ferry::detail
