// These functions answer questions about the tensors, storages and devices in a graph.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "graph/document.h"
#include "tensorferry/item.h"

namespace ferry::detail {

/// Returns true if the byte size of a tensor of this shape fits in an int64. Empty dimensions count as 1.
[[nodiscard]] bool is_countable(Dims shape, DType dtype);

/// Returns the number of elements. Shapes in a graph have been checked not to overflow.
[[nodiscard]] std::uint64_t element_count(Dims shape);

/// Returns the row-major strides of a shape.
[[nodiscard]] std::vector<std::int64_t> contiguous_strides(Dims shape);
[[nodiscard]] bool is_contiguous(const Tensor& tensor);

/// Returns the byte range of its storage that a dense or quantized tensor can reach.
[[nodiscard]] Extent viewed_bytes(const Tensor& tensor);

/// Returns the dense tensors that a sparse, quantized or nested tensor is made of, besides its own storage.
[[nodiscard]] std::vector<NodeId> inner_tensors(const Graph& graph, NodeId tensor);

/// Returns the storage that a node views directly, or kNoStorage.
[[nodiscard]] StorageId own_storage(const Graph& graph, NodeId node);

/// Returns each storage that a tensor or storage node uses. The storage that holds the values comes first. A
/// wrapper subclass uses none, because its data is in its attributes.
[[nodiscard]] std::vector<StorageId> storages_of(const Graph& graph, NodeId node);

/// Returns the device of a tensor or storage node.
[[nodiscard]] Device device_of(const Document& document, NodeId node);

/// Returns the size in bytes of the values of a tensor or storage node. A view's storage may be larger.
[[nodiscard]] std::uint64_t value_bytes(const Document& document, NodeId node);

/// Returns the device that a pickled `torch.device` names, or nullopt if `node` is something else.
[[nodiscard]] std::optional<Device> as_device(const Graph& graph, NodeId node);

/// Adds a `torch.device` node.
NodeId add_device(Graph& graph, const Device& device);

/// The position of the device among the `parts` of a wrapper tensor.
inline constexpr std::size_t kWrapperDevice = 6;

/// Returns the "module.name" of a global or of an object's callable, escaped for use in a message.
[[nodiscard]] std::string class_name(const Graph& graph, NodeId node);

struct GlobalName {
  std::string module;
  std::string name;  ///< It has dots for a member of a class.
};

/// Returns the name of a global. Before protocol 4, a nested class or a class method is pickled as
/// `getattr(Outer, "member")`, and this names that too.
[[nodiscard]] std::optional<GlobalName> global_named_by(const Graph& graph, NodeId node);

[[nodiscard]] ItemKind item_kind(const Graph& graph, NodeId node);

/// Returns the name of a value's type for a message, such as "int", "dict" or "argparse.Namespace".
[[nodiscard]] std::string type_name(const Graph& graph, NodeId node);

/// Returns true for a value of `bytes` or `bytearray`, wherever it is kept.
[[nodiscard]] bool is_bytes(const Graph& graph, NodeId node);

/// Returns the bytes of such a value or of a string, as they were read. The result borrows from `document`.
[[nodiscard]] SourcePtr bytes_source(const Document& document, NodeId node);

/// Says whether a walk goes into the files that are held as bytes.
enum class Reach : std::uint8_t { nested_files, own_file };

/// Returns each node that can be reached from the document's roots, in the order in which a pickle holds
/// them.
[[nodiscard]] std::vector<NodeId> reachable_nodes(const Document& document,
                                                  Reach reach = Reach::nested_files);

/// Returns the storages that the reachable nodes use, in order of first use.
[[nodiscard]] std::vector<StorageId> used_storages(const Document& document,
                                                   Reach reach = Reach::nested_files);

[[nodiscard]] std::vector<Blob> blobs_of(const Document& document, std::span<const StorageId> storages);

}  // namespace ferry::detail
