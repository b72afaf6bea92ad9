// Spells tensor nodes as the calls that PyTorch itself writes.
#pragma once

#include <vector>

#include "codec/pickle_writer.h"
#include "graph/document.h"

namespace ferry::detail {

/// Knows Parameters, subclasses and the kinds of tensor. How storages and views of them are spelled is left
/// to a subclass, since a file and a loader need different things.
class TensorWriter : public PickleWriter {
 public:
  explicit TensorWriter(const Document& document, PickleStyle style = {})
      : PickleWriter(document.graph, document.name, style), document_(document) {}

 protected:
  /// A call in two steps, since a tensor subclass takes the function and its arguments apart.
  enum class Part : std::uint8_t { function, arguments };

  void emit(NodeId node) override;

  /// Puts a storage on the stack.
  virtual void emit_storage(const StorageRef& storage) = 0;

  /// Puts a part of the call that makes the dense tensor `node` on the stack, whatever it is then dressed as.
  virtual void emit_dense(Part part, NodeId node) = 0;

  /// Puts the tensor `node` on the stack, not yet as a Parameter.
  virtual void emit_plain_tensor(NodeId node);

  /// Puts the function that gives the tensor `node` its class and attributes on the stack.
  virtual void emit_subclass_rebuilder(NodeId node);

  /// Puts the function that makes a sparse, nested or wrapper tensor from its parts on the stack.
  virtual void emit_rebuild(const Tensor& tensor) { value(tensor.rebuild); }

  /// Puts the dict of lazy bits on the stack, if the tensor has any.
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
};

/// What the innermost call is told: a Parameter sets this itself.
[[nodiscard]] inline bool data_requires_grad(const Tensor& tensor) {
  return tensor.requires_grad && !tensor.parameter;
}

}  // namespace ferry::detail
