// Makes PyTorch tensors over our own memory through DLPack, which needs no linking against PyTorch.
#pragma once

#include "bindings.h"
#include "load/host_storages.h"

namespace ferry::python {

class TensorMaker {
 public:
  /// `exchange` is torch.Tensor.__dlpack_c_exchange_api__, or None where PyTorch lacks it. `from_capsule` is
  /// the slower way that every version has.
  TensorMaker(nb::handle exchange, nb::object from_capsule);

  /// Returns a CPU tensor that owns `bytes`. `dtype` must be one that every version of DLPack has.
  [[nodiscard]] nb::object make(HostBytes bytes, DType dtype, Dims shape, Dims strides) const;

 private:
  int (*import_)(void* tensor, void** object) = nullptr;
  nb::object from_capsule_;
};

}  // namespace ferry::python
