// Registers a kernel for each operator, and implements the few that cannot use the CPU's kernel.
#include <ATen/EmptyTensor.h>
#include <ATen/TensorOperators.h>
#include <ATen/native/SparseTensorUtils.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <string>

#include "backend.h"
#include "fallback.h"
#include "host_aliases.h"

// PyTorch exports this, but ships no header for it.
namespace at::native {
DECLARE_DISPATCH(Tensor (*)(const Tensor&, IntArrayRef), flatten_indices_stub)
}  // namespace at::native

namespace ferry::sim {
namespace {

using Key = c10::DispatchKey;
using OptionalTensor = std::optional<at::Tensor>;

constexpr c10::DispatchKeySet kDenseKeys(Key::PrivateUse1);

c10::Device new_tensor_device(std::optional<c10::Device> device, std::optional<bool> pin_memory) {
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
  return existing(device.value_or(kSim));
}

at::Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype,
                 std::optional<c10::Layout> /*layout*/, std::optional<c10::Device> device,
                 std::optional<bool> pin_memory, std::optional<c10::MemoryFormat> format) {
  const c10::DeviceGuard guard(new_tensor_device(device, pin_memory));
  return at::detail::empty_generic(size, device_allocator(), kDenseKeys, c10::dtype_or_default(dtype),
                                   format);
}

at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef strides, std::optional<at::ScalarType> dtype,
                         std::optional<c10::Layout> /*layout*/, std::optional<c10::Device> device,
                         std::optional<bool> pin_memory) {
  const c10::DeviceGuard guard(new_tensor_device(device, pin_memory));
  return at::detail::empty_strided_generic(size, strides, device_allocator(), kDenseKeys,
                                           c10::dtype_or_default(dtype));
}

/// Performs every dense copy to, from or between sim devices.
at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool /*non_blocking*/) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  HostAliases aliases;
  aliases.to_host(to).copy_(aliases.to_host(from));
  return to;
}

// The CPU's set_ functions work on sim, because they only change pointers and grow a storage with its own
// allocator.
at::Tensor& set_storage(at::Tensor& self, c10::Storage storage, std::int64_t offset, at::IntArrayRef size,
                        at::IntArrayRef strides) {
  const c10::DeviceGuard guard(self.device());
  return at::native::set_storage_cpu_(self, std::move(storage), offset, size, strides);
}

/// Tells `Module.to` whether it may keep a Parameter and swap its data. Replacing the Parameter would untie
/// weights.
bool can_swap_data(const at::Tensor& self, const at::Tensor& from) {
  const auto is_real = [](const at::Tensor& tensor) {
    return (tensor.is_cpu() || tensor.is_cuda() || tensor.device().type() == kSim) &&
           !tensor.is_quantized() && !tensor.is_nested();
  };
  return self.key_set() == from.key_set() ||
         (is_real(self) && is_real(from) && self.layout() == from.layout());
}

void record_stream(at::Tensor& /*self*/, c10::Stream /*stream*/) {}

// PyTorch expects every accelerator to have fused LSTM and GRU cells, and has no CPU kernels for them. They
// are registered above autograd, which therefore sees their steps and needs no backward kernels.

std::vector<at::Tensor> gates(const at::Tensor& products, const OptionalTensor& bias, std::int64_t count) {
  return (bias && bias->defined() ? products + *bias : products).chunk(count, 1);
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> lstm_cell(const at::Tensor& input, const at::Tensor& hidden,
                                                         const at::Tensor& cell,
                                                         const OptionalTensor& input_bias,
                                                         const OptionalTensor& hidden_bias) {
  const std::vector<at::Tensor> x = gates(input, input_bias, 4);
  const std::vector<at::Tensor> h = gates(hidden, hidden_bias, 4);
  at::Tensor next = (x[1] + h[1]).sigmoid() * cell + (x[0] + h[0]).sigmoid() * (x[2] + h[2]).tanh();
  return {(x[3] + h[3]).sigmoid() * next.tanh(), next, input.new_empty({0})};
}

std::tuple<at::Tensor, at::Tensor> gru_cell(const at::Tensor& input, const at::Tensor& hidden,
                                            const at::Tensor& state, const OptionalTensor& input_bias,
                                            const OptionalTensor& hidden_bias) {
  const std::vector<at::Tensor> x = gates(input, input_bias, 3);
  const std::vector<at::Tensor> h = gates(hidden, hidden_bias, 3);
  const at::Tensor candidate = (x[2] + (x[0] + h[0]).sigmoid() * h[2]).tanh();
  return {candidate + (x[1] + h[1]).sigmoid() * (state - candidate), input.new_empty({0})};
}

/// Asks the CPU which attention kernel it would take, so that the results match the CPU's bit for bit.
std::int64_t choose_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                              const OptionalTensor& mask, double dropout, bool causal,
                              std::optional<double> scale, bool grouped) {
  return at::_fused_sdp_choice(query, key, value, mask, dropout, causal, scale, grouped);
}

at::Tensor flatten_indices(const at::Tensor& indices, at::IntArrayRef size) {
  HostAliases aliases;
  return aliases.to_device(at::sparse::flatten_indices(aliases.to_host(indices), size), indices.device());
}

/// Registrations last as long as their library, so this one is never destroyed.
torch::Library& library(const char* space, Key key) {
  return *new torch::Library(torch::Library::IMPL, space, key, __FILE__, __LINE__);
}

torch::CppFunction on_host() { return torch::CppFunction::makeFromBoxedFunction<run_on_host>(); }

torch::CppFunction kernel_for(const std::string& name) {
  // Copies may mix devices, and so may operators that take a nested tensor's sizes, which are on the CPU.
  for (const char* mixed_device_op : {"aten::copy_", "aten::copy_sparse_to_sparse_",
                                      "aten::_nested_view_from_buffer", "aten::_nested_from_padded"}) {
    if (name == mixed_device_op) return torch::CppFunction::makeFromBoxedFunction<copy_on_host>();
  }
  for (const char* query_op : {"aten::_nested_tensor_size", "aten::_nested_tensor_strides",
                               "aten::_nested_tensor_storage_offsets"}) {
    if (name == query_op) return torch::CppFunction::makeFromBoxedFunction<describe_on_host>();
  }
  return on_host();
}

/// The dispatcher prefers an operator's generic decomposition to a fallback, but that is slower than the
/// CPU's kernel and rounds differently. So each operator that has a kernel for `cpu`, and none yet for `sim`,
/// is registered by name.
void route_cpu_kernels(Key cpu, Key sim) {
  torch::Library& aten = library("aten", sim);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (!op || name.getNamespace() != "aten" || !op->hasKernelForDispatchKey(cpu) ||
        op->hasKernelForDispatchKey(sim))
      continue;
    aten.impl(c10::toString(name).c_str(), kernel_for(name.name));
  }
  library("_", sim).fallback(on_host());
}

}  // namespace

void register_kernels() {
  torch::Library& dense = library("aten", Key::PrivateUse1);
  dense.impl("empty.memory_format", empty);
  dense.impl("empty_strided", empty_strided);
  dense.impl("_copy_from", copy_from);
  dense.impl("set_.source_Storage", at::native::set_);
  dense.impl("set_.source_Storage_storage_offset", set_storage);
  dense.impl("set_.source_Tensor", at::native::set_tensor_);
  dense.impl("record_stream", record_stream);
  // Views are frequent, and touch no data.
  dense.impl("as_strided", at::native::as_strided_tensorimpl);
  dense.impl("view", at::native::view);
  dense.impl("_reshape_alias", at::native::_reshape_alias);
  // These have one generic kernel, which picks an implementation by device or refuses an unknown one.
  for (const char* name : {"convolution", "_convolution", "convolution_backward", "mode.values"})
    dense.impl(name, on_host());

  for (const Key key : {Key::PrivateUse1, Key::AutogradPrivateUse1}) {
    torch::Library& composite = library("aten", key);
    composite.impl("_thnn_fused_lstm_cell", lstm_cell);
    composite.impl("_thnn_fused_gru_cell", gru_cell);
    // torch.load calls this, and PyTorch 2.6's kernel refuses a device that it does not know.
    composite.impl("_validate_sparse_compressed_tensor_args", on_host());
  }
  for (const Key key :
       {Key::PrivateUse1, Key::SparsePrivateUse1, Key::SparseCsrPrivateUse1, Key::AutogradPrivateUse1}) {
    library("aten", key).impl("_has_compatible_shallow_copy_type", can_swap_data);
  }
  // Resolving a conj or neg bit is itself a copy, so a copy must not try to resolve the bit first.
  for (const Key key : {Key::Conjugate, Key::Negative})
    library("aten", key).impl("_copy_from", torch::CppFunction::makeFallthrough());

  route_cpu_kernels(Key::CPU, Key::PrivateUse1);
  route_cpu_kernels(Key::SparseCPU, Key::SparsePrivateUse1);
  route_cpu_kernels(Key::SparseCsrCPU, Key::SparseCsrPrivateUse1);
  route_cpu_kernels(Key::NestedTensorCPU, Key::NestedTensorPrivateUse1);
  // Generic code calls these two by device type, bypassing the dispatcher.
  at::native::flatten_indices_stub.set_privateuse1_dispatch_ptr(flatten_indices);
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(choose_attention);
}

}  // namespace ferry::sim
