// The graph holds a checkpoint's objects as nodes, and never runs any of their code. Nodes have identity, so
// shared values and cycles are preserved.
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
  big_integer,  ///< An integer beyond int64. bytes() is little-endian two's complement.
  string,       ///< bytes() is UTF-8, perhaps with lone surrogates.
  old_string,   ///< A Python 2 `str` that is not ASCII. The file does not record its encoding.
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
  file,        ///< Bytes that the document keeps as a source: see FileRef.
  storage,
  tensor,
};

/// Describes a pickled call, which is never made, and the items and state that its result would then get.
struct Object {
  enum class Call : std::uint8_t {
    reduce,  ///< callable(*args)
    newobj,  ///< callable.__new__(callable, *args, **kwargs)
  };
  Call call = Call::reduce;
  NodeId callable = kNoNode;
  NodeId args = kNoNode;    ///< A tuple.
  NodeId kwargs = kNoNode;  ///< A dict.
  NodeId items = kNoNode;   ///< A list of the appended items. It is not a separate Python object.
  NodeId pairs = kNoNode;   ///< A dict of the items assigned by key. It is not a separate object either.
  NodeId state = kNoNode;
  NodeId setter = kNoNode;  ///< If set, `setter(object, state)` takes the place of `__setstate__`.
  bool in_program = false;  ///< This is set for a `torch.device` that a program's patch refers to.
};

/// Refers to a storage that was pickled as a value of its own, outside any tensor.
struct StorageRef {
  StorageId id = kNoStorage;
  std::optional<DType> dtype{};  ///< This is nullopt for an untyped storage.
};

struct Extent {
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
};

/// Refers to a bytes value that is kept as a source, because it is large or because it is a file in itself.
/// If that file has been opened, its objects are in this graph too, and the outline lists them in its place.
struct FileRef {
  Extent extent{};       ///< This is where a value that was left unread lies in its pickle.
  bool as_text = false;  ///< If true, the extent is UTF-8 with a code point for each byte, as in protocol 2.
  bool is_bytearray = false;
  std::uint32_t index = 0;  ///< This is its position in Document::nested.
  NodeId root = kNoNode;
  NodeId sections = kNoNode;  ///< A program has a dict of its sections here.
};

struct Tensor {
  TensorKind kind = TensorKind::dense;
  DType dtype = DType::float32;
  bool requires_grad = false;
  bool parameter = false;
  bool conjugate = false;  ///< If this or `negative` is set, the stored bytes differ from the values.
  bool negative = false;
  bool old_subclass_form = false;  ///< If true, `state` replaces `__dict__`, as in PyTorch 1.8 to 1.10.
  Dims shape{};

  // Dense and quantized tensors view a storage. Meta tensors have only strides.
  Dims strides{};
  std::int64_t offset = 0;  ///< The storage offset, in elements.
  StorageId storage = kNoStorage;

  // Sparse, nested and wrapper tensors are kept as the call `rebuild(*parts)`. For a quantized tensor `parts`
  // is its quantizer's parameters. Either may hold further tensors: see inner_tensors().
  NodeId rebuild = kNoNode;
  NodeId parts = kNoNode;

  NodeId subclass = kNoNode;  ///< The tensor's class, if it is a subclass or has attributes.
  NodeId state = kNoNode;     ///< The tensor's Python attributes.
  NodeId hooks = kNoNode;     ///< Backward hooks, which only very old files hold.
  /// The dict that holds the conj and neg bits, if a backend has added its own keys to it.
  NodeId backend_metadata = kNoNode;
};

/// Nodes are never removed. Returned views and references stay valid as long as the graph lives, but a span
/// from items() goes stale when its container grows.
class Graph {
 public:
  static constexpr NodeId kNone = 0;
  static constexpr NodeId kFalse = 1;
  static constexpr NodeId kTrue = 2;
  static constexpr NodeId kEmptyTuple = 3;

  Graph();

  /// Returns a graph with the same nodes, to which more can be added without touching this one. It shares
  /// their payloads, so it must not change them, nor outlive this graph.
  [[nodiscard]] Graph overlay() const;

  [[nodiscard]] std::size_t size() const { return nodes_.size(); }
  [[nodiscard]] Kind kind(NodeId id) const { return nodes_[id].kind; }
  [[nodiscard]] bool is(NodeId id, Kind kind) const { return id != kNoNode && nodes_[id].kind == kind; }

  /// Reserves room for `count` more nodes. Unused room costs only address space.
  void reserve(std::size_t count) { nodes_.reserve(nodes_.size() + count); }

  NodeId add_integer(std::int64_t value);
  NodeId add_real(double value);
  /// Adds a node of a kind that has bytes(), and copies the bytes.
  NodeId add_bytes(Kind kind, std::string_view bytes);
  NodeId add_string(std::string_view utf8) { return add_bytes(Kind::string, utf8); }
  /// Neither name may hold a newline.
  NodeId add_global(std::string_view module, std::string_view name);
  /// Adds a node of a kind that has items().
  NodeId add_container(Kind kind, std::span<const NodeId> items = {});
  NodeId add_tuple(std::initializer_list<NodeId> items) {
    return add_container(Kind::tuple, {items.begin(), items.size()});
  }
  NodeId add_object(const Object& object);
  NodeId add_extent(Extent extent);
  NodeId add_file(const FileRef& file);
  NodeId add_storage(StorageRef storage);
  NodeId add_tensor(const Tensor& tensor);
  /// Returns a copy of `dims` that lives as long as the graph.
  Dims keep(Dims dims);

  /// Gives `id` the value of `other`, so that every reference to `id` sees it. `other` must not be used
  /// again.
  void replace(NodeId id, NodeId other) { nodes_[id] = nodes_[other]; }
  /// Appends to a list, set or dict.
  void append(NodeId container, std::span<const NodeId> items);
  void truncate(NodeId container, std::size_t size) {
    nodes_[container].size = static_cast<std::uint32_t>(size);
  }

  /// Returns the value of a boolean or an integer.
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
  [[nodiscard]] const FileRef& file(NodeId id) const { return *payload<FileRef>(id); }
  [[nodiscard]] FileRef& file(NodeId id) { return *payload<FileRef>(id); }

  [[nodiscard]] std::string_view global_module(NodeId id) const;
  [[nodiscard]] std::string_view global_name(NodeId id) const;
  [[nodiscard]] bool is_global(NodeId id, std::string_view module, std::string_view name) const;
  /// Returns true for an object whose callable is that global.
  [[nodiscard]] bool is_call(NodeId id, std::string_view module, std::string_view name) const {
    return is(id, Kind::object) && is_global(object(id).callable, module, name);
  }
  [[nodiscard]] bool is_string(NodeId id, std::string_view value) const {
    return is(id, Kind::string) && bytes(id) == value;
  }

  /// Returns the dict that holds the keys and values of a dict or of an object such as an OrderedDict, or
  /// kNoNode.
  [[nodiscard]] NodeId mapping(NodeId id) const;
  /// Returns the value under a string key of mapping(id), or kNoNode.
  [[nodiscard]] NodeId find(NodeId id, std::string_view key) const;

  /// Appends every node that `id` refers to directly, in the order in which a pickle holds them.
  void references(NodeId id, std::vector<NodeId>& out) const;

 private:
  struct Node {
    Kind kind;
    /// The capacity of a container's array as a power of two, or 0 until it has grown.
    std::uint8_t capacity_log2;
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
