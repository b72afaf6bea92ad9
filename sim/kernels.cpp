// Implements the operators that make, view and copy tensors, which cannot borrow the CPU's kernels.
#include <ATen/EmptyTensor.h>
#include <ATen/native/DispatchStub.h>
#include <ATen/native/SparseTensorUtils.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_pinned_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>

#include "backend.h"
#include "fallback.h"
#include "host_aliases.h"
#include "streams.h"

// PyTorch exports this, but ships no header for it.
namespace at::native {
DECLARE_DISPATCH(Tensor (*)(const Tensor&, IntArrayRef), flatten_indices_stub)
}  // namespace at::native

namespace ferry::sim {
namespace {

c10::DispatchKeySet dense_keys() { return c10::DispatchKeySet(simulated_key(c10::DispatchKey::Dense)); }

c10::Device new_tensor_device(std::optional<c10::Device> device, std::optional<bool> pin_memory) {
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
  return existing(device.value_or(simulated_type()));
}

at::Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype,
                 std::optional<c10::Layout> /*layout*/, std::optional<c10::Device> device,
                 std::optional<bool> pin_memory, std::optional<c10::MemoryFormat> format) {
  const c10::DeviceGuard guard(new_tensor_device(device, pin_memory));
  return at::detail::empty_generic(size, device_allocator(), dense_keys(), c10::dtype_or_default(dtype),
                                   format);
}

at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef strides, std::optional<at::ScalarType> dtype,
                         std::optional<c10::Layout> /*layout*/, std::optional<c10::Device> device,
                         std::optional<bool> pin_memory) {
  const c10::DeviceGuard guard(new_tensor_device(device, pin_memory));
  return at::detail::empty_strided_generic(size, strides, device_allocator(), dense_keys(),
                                           c10::dtype_or_default(dtype));
}

// The CPU's set_ functions work on a simulated device, because they only change pointers and grow a storage
// with its own allocator.
at::Tensor& set_storage(at::Tensor& self, c10::Storage storage, std::int64_t offset, at::IntArrayRef size,
                        at::IntArrayRef strides) {
  const c10::DeviceGuard guard(self.device());
  return at::native::set_storage_cpu_(self, std::move(storage), offset, size, strides);
}

/// Tells `Module.to` whether it may keep a Parameter and swap its data. Replacing the Parameter would untie
/// weights.
bool can_swap_data(const at::Tensor& self, const at::Tensor& from) {
  const auto is_real = [](const at::Tensor& tensor) {
    return (tensor.is_cpu() || tensor.is_cuda() || is_simulated(tensor.device())) && !tensor.is_quantized() &&
           !tensor.is_nested();
  };
  return self.key_set() == from.key_set() ||
         (is_real(self) && is_real(from) && self.layout() == from.layout());
}

void record_stream(at::Tensor& /*self*/, c10::Stream /*stream*/) {}

/// PyTorch's kernel reads the tensor's address, which a pending copy forbids although no value is used.
bool tensor_is_pinned(const at::Tensor& self, std::optional<c10::Device> device) {
  return is_being_filled(self.storage()) || at::native::is_pinned(self, device);
}

at::Tensor flatten_indices(const at::Tensor& indices, at::IntArrayRef size) {
  HostAliases aliases;
  return aliases.to_device(at::sparse::flatten_indices(aliases.to_host(indices), size), indices.device());
}

}  // namespace

void register_basic_kernels() {
  using Key = c10::DispatchKey;
  const auto on_host = [] { return torch::CppFunction::makeFromBoxedFunction<run_on_host>(); };
  torch::Library& dense = library("aten", simulated_key(Key::Dense));
  dense.impl("empty.memory_format", empty);
  dense.impl("empty_strided", empty_strided);
  dense.impl("copy_", copy);
  dense.impl("set_.source_Storage", at::native::set_);
  dense.impl("set_.source_Storage_storage_offset", set_storage);
  dense.impl("set_.source_Tensor", at::native::set_tensor_);
  dense.impl("record_stream", record_stream);
  library("aten", Key::CPU).impl("is_pinned", tensor_is_pinned);
  // Views are frequent, and touch no data.
  dense.impl("as_strided", at::native::as_strided_tensorimpl);
  dense.impl("view", at::native::view);
  dense.impl("_reshape_alias", at::native::_reshape_alias);
  // These have one generic kernel, which picks an implementation by device or refuses an unknown one.
  for (const char* name : {"convolution", "_convolution", "convolution_backward", "mode.values"})
    dense.impl(name, on_host());
  // torch.load calls this, and its kernel checks the indices with code for the device.
  for (const Key key : {Key::Dense, Key::AutogradFunctionality})
    library("aten", simulated_key(key)).impl("_validate_sparse_compressed_tensor_args", on_host());

  // Generic code calls this by device type, bypassing the dispatcher.
  if (simulates_cuda()) return at::native::flatten_indices_stub.set_cuda_dispatch_ptr(flatten_indices);
  at::native::flatten_indices_stub.set_privateuse1_dispatch_ptr(flatten_indices);
  for (const Key key : {Key::Dense, Key::Sparse, Key::SparseCsr, Key::AutogradFunctionality})
    library("aten", simulated_key(key)).impl("_has_compatible_shallow_copy_type", can_swap_data);
}

}  // namespace ferry::sim
