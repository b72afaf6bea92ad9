// CPU tensors over the memory of sim tensors, for the length of one operator call.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

namespace ferry::sim {

class HostAliases {
 public:
  /// The alias of a sim tensor. Any other tensor is its own. Tensors that share a storage get aliases that
  /// do.
  [[nodiscard]] at::Tensor to_host(const at::Tensor& tensor);

  /// What a kernel's result is on `device`: an argument, a view of one, or new memory that the device adopts.
  [[nodiscard]] at::Tensor to_device(const at::Tensor& result, c10::Device device);

  /// Gives a tensor that a kernel has written the sizes and the memory that its alias has now.
  void write_back(const at::Tensor& tensor);

 private:
  template <typename T>
  struct Twins {
    T original;
    T host;
  };

  c10::Storage host_storage(const c10::Storage& storage);
  c10::Storage device_storage(const c10::Storage& host, c10::Device device);

  c10::SmallVector<Twins<at::Tensor>, 8> tensors_;
  c10::SmallVector<Twins<c10::Storage>, 8> storages_;
};

}  // namespace ferry::sim
