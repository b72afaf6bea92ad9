// Questions about PyTorch's values in a graph.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "graph/document.h"

namespace ferry::detail {

/// True if the bytes of a tensor of this shape can be counted in an int64, even were it not empty.
[[nodiscard]] bool is_countable(Dims shape, DType dtype);

/// The number of elements. Shapes in a graph have been checked not to overflow.
[[nodiscard]] std::uint64_t element_count(Dims shape);

/// Row-major strides.
[[nodiscard]] std::vector<std::int64_t> contiguous_strides(Dims shape);
[[nodiscard]] bool is_contiguous(const Tensor& tensor);

/// The bytes of its storage, from first to last, that a dense or quantized tensor can reach.
[[nodiscard]] Extent viewed_bytes(const Tensor& tensor);

/// The dense tensors that a sparse, quantized or nested tensor is made of, besides its own storage.
[[nodiscard]] std::vector<NodeId> inner_tensors(const Graph& graph, NodeId tensor);

/// The storage that a node views directly, or kNoStorage.
[[nodiscard]] StorageId own_storage(const Graph& graph, NodeId node);

/// Every storage that a tensor or storage node needs, each once, with that of its values first.
/// A wrapper needs none: its data is in its attributes.
[[nodiscard]] std::vector<StorageId> storages_of(const Graph& graph, NodeId node);

/// The device of a tensor or storage node.
[[nodiscard]] Device device_of(const Document& document, NodeId node);

/// The bytes of the values of a tensor or storage node, however large its storage is.
[[nodiscard]] std::uint64_t value_bytes(const Document& document, NodeId node);

/// What a stored `torch.device` names, or nothing if `node` is something else.
[[nodiscard]] std::optional<Device> as_device(const Graph& graph, NodeId node);

/// A new `torch.device` node.
NodeId add_device(Graph& graph, const Device& device);

/// The position of the device among the `parts` of a wrapper tensor.
inline constexpr std::size_t kWrapperDevice = 6;

/// "module.name" of a global, or of an object's callable. Escaped.
[[nodiscard]] std::string class_name(const Graph& graph, NodeId node);

/// What a person would call a value: "int", "dict", "argparse.Namespace".
[[nodiscard]] std::string type_name(const Graph& graph, NodeId node);

/// Every node that can be reached from the document's roots, each once, in the order of a pickle.
[[nodiscard]] std::vector<NodeId> reachable_nodes(const Document& document);

/// The storages that those nodes use, in order of first use.
[[nodiscard]] std::vector<StorageId> used_storages(const Document& document);

[[nodiscard]] std::vector<Blob> blobs_of(const Document& document, std::span<const StorageId> storages);

}  // namespace ferry::detail
