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

  void spell(NodeId node) override;

  /// Puts a storage on the stack.
  virtual void spell_storage(const StorageRef& storage) = 0;

  /// Puts a part of the call that makes the dense tensor `node` on the stack, whatever it is then dressed as.
  virtual void spell_dense(Part part, NodeId node) = 0;

  /// Puts the tensor `node` on the stack, not yet as a Parameter.
  virtual void spell_undressed(NodeId node);

  /// Puts the function that gives the tensor `node` its class and attributes on the stack.
  virtual void spell_dresser(NodeId node);

  /// Puts the function that makes a sparse, nested or wrapper tensor from its parts on the stack.
  virtual void spell_rebuild(const Tensor& tensor) { value(tensor.rebuild); }

  /// Puts the dict of lazy bits on the stack, if the tensor has any.
  void spell_lazy_bits(const Tensor& tensor);
  void spell_hooks(NodeId hooks);
  void spell_dtype(DType dtype) { global("torch", to_string(dtype)); }

  [[nodiscard]] const Document& document() const { return document_; }

 private:
  void spell_call(Part part, NodeId node);
  void spell_quantized_arguments(const Tensor& tensor);
  void spell_meta_arguments(const Tensor& tensor);
  void spell_parameter(NodeId node);
  void spell_subclass(NodeId node);

  const Document& document_;
};

/// What the innermost call is told: a Parameter sets this itself.
[[nodiscard]] inline bool data_requires_grad(const Tensor& tensor) {
  return tensor.requires_grad && !tensor.parameter;
}

}  // namespace ferry::detail
