// Writes tensor nodes as the calls that PyTorch itself writes.
#pragma once

#include <vector>

#include "codec/pickle_writer.h"
#include "formats/formats.h"
#include "graph/document.h"

namespace ferry::detail {

/// This class writes Parameters, tensor subclasses and each kind of tensor. A derived class writes storages
/// and dense views, because a file and the Python loader need them in different forms.
class TensorWriter : public PickleWriter {
 public:
  explicit TensorWriter(const Document& document, PickleStyle style = {})
      : PickleWriter(document.graph, document.name, style), document_(document) {}

  /// Returns the storage of each blob that the pickle's bytes values hold, or kNoStorage.
  [[nodiscard]] const std::vector<StorageId>& embedded_storages() const { return embedded_.blob_storages; }

  /// Returns the storages that those blobs read only a part of.
  [[nodiscard]] const std::vector<StorageId>& read_in_part() const { return embedded_.read_in_part; }

 protected:
  /// A rebuild call is written in two parts, because the rebuilder of a tensor subclass takes the function
  /// and its arguments separately.
  enum class Part : std::uint8_t { function, arguments };

  void emit(NodeId node) override;
  [[nodiscard]] Layout layout_of(NodeId node) override;

  /// Notes the storages of bytes that go into the pickle, and returns their layout.
  [[nodiscard]] Layout embed(OutputPlan bytes);

  /// Pushes a storage.
  virtual void emit_storage(const StorageRef& storage) = 0;

  /// Pushes one part of the call that makes the dense tensor `node`, before any Parameter or subclass wraps
  /// it.
  virtual void emit_dense(Part part, NodeId node) = 0;

  /// Pushes the tensor `node` without wrapping it in a Parameter.
  virtual void emit_plain_tensor(NodeId node);

  /// Pushes the function that gives the tensor `node` its class and attributes.
  virtual void emit_subclass_rebuilder(NodeId node);

  /// Pushes the function that makes a sparse, nested or wrapper tensor from its parts.
  virtual void emit_rebuild(const Tensor& tensor) { value(tensor.rebuild); }

  /// Pushes the dict that holds the conj and neg bits, if the tensor needs one.
  void emit_lazy_bits(const Tensor& tensor);
  void emit_hooks(NodeId hooks);
  void emit_dtype(DType dtype) { global("torch", to_string(dtype)); }

  [[nodiscard]] const Document& document() const { return document_; }

 private:
  void emit_call(Part part, NodeId node);
  void emit_quantized_arguments(const Tensor& tensor);
  void emit_meta_arguments(const Tensor& tensor);
  void emit_parameter(NodeId node);
  void emit_subclass(NodeId node);

  const Document& document_;
  OutputPlan embedded_;
};

/// Returns the `requires_grad` of the innermost rebuild call. It is false for a Parameter, whose own call
/// sets the flag.
[[nodiscard]] inline bool data_requires_grad(const Tensor& tensor) {
  return tensor.requires_grad && !tensor.parameter;
}

}  // namespace ferry::detail
