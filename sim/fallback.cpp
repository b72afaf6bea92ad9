#include "fallback.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include <algorithm>

#include "backend.h"
#include "host_aliases.h"
#include "streams.h"

namespace ferry::sim {
namespace {

std::span<c10::IValue> arguments_of(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  return std::span(*stack).last(op.schema().arguments().size());
}

/// Returns the device of a call: its device argument, or else the device of its first simulated tensor. Only
/// a generator brings a call that has neither here.
c10::Device call_device(std::span<const c10::IValue> arguments) {
  std::optional<c10::Device> found;
  bool has_generator = false;
  for (const c10::IValue& value : arguments) {
    if (value.isDevice())
      return is_simulated(value.toDevice()) ? existing(value.toDevice()) : value.toDevice();
    has_generator = has_generator || value.isGenerator();
    for_each_tensor(value, [&](const at::Tensor& tensor) {
      if (!found && is_simulated(tensor.device())) found = tensor.device();
    });
  }
  return found.value_or(has_generator ? c10::Device(c10::DeviceType::CPU) : current_device());
}

/// A real GPU makes the host wait where it needs a value, or a size that depends on values.
bool waits_for_device(const c10::OperatorHandle& op) {
  return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape) ||
         op.schema().name().find("linalg") != std::string::npos;
}

/// Calls the CPU's kernel, with the random numbers of `device` if it takes any.
void call_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack, c10::Device device) {
  const std::span<c10::IValue> arguments = arguments_of(op, stack);
  const auto given = std::ranges::find_if(arguments, &c10::IValue::isGenerator);
  const bool is_given = given != arguments.end();
  if (!is_given && !(is_simulated(device) && op.hasTag(at::Tag::nondeterministic_seeded)))
    return op.callBoxed(stack);
  draw_on_host(device, is_given ? std::optional(given->toGenerator()) : std::nullopt,
               [&](const std::optional<at::Generator>& on_host) {
                 if (is_given) *given = on_host;
                 op.callBoxed(stack);
               });
}

void call_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack, c10::Device device) {
  use_devices();
  const c10::FunctionSchema& schema = op.schema();
  const std::span<c10::IValue> arguments = arguments_of(op, stack);
  if (has_pending_copies() && is_simulated(device) && waits_for_device(op))
    synchronize(current_stream(device));

  HostAliases aliases;
  c10::SmallVector<at::Tensor, 4> written;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    c10::IValue& value = arguments[i];
    if (is_written(schema.arguments()[i]))
      for_each_tensor(value, [&](const at::Tensor& tensor) { written.push_back(tensor); });
    map_tensors(value, [&](const at::Tensor& tensor) { return aliases.to_host(tensor); });
    if (value.isDevice() && is_simulated(value.toDevice())) value = c10::Device(c10::DeviceType::CPU);
  }
  try {
    // Autograd and autocast have already run on the device's tensors, and must not run again on the aliases.
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastCPU);
    call_kernel(op, stack, device);
  } catch (const c10::Error& error) {
    if (error.msg().starts_with("Could not run") &&
        !op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU))
      refuse(op, stack);
    if (is_simulated(device)) rethrow_for(device, error);
    throw;
  }
  for (const at::Tensor& tensor : written) aliases.write_back(tensor);
  for (c10::IValue& result : std::span(*stack).last(schema.returns().size())) {
    map_tensors(result, [&](const at::Tensor& tensor) { return aliases.to_device(tensor, device); });
  }
}

}  // namespace

void copy_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  call_on_host(op, stack, call_device(arguments_of(op, stack)));
}

void describe_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  call_on_host(op, stack, c10::DeviceType::CPU);
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  check_devices(op, arguments_of(op, stack));
  copy_on_host(op, stack);
}

void run_on_host_or_decompose(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  if (are_on_one_device(arguments_of(op, stack))) return copy_on_host(op, stack);
  op.callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd, *stack);
}

void decompose(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
}

void refuse(const c10::OperatorHandle& op, torch::jit::Stack* /*stack*/) {
  cannot_simulate(
      c10::str("The operator ", op.operator_name(), ", which has no CPU kernel for these tensors,"));
}

void communicate_on_host(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  if (!keys.has_backend(c10::BackendComponent::CUDABit)) return op.redispatchBoxed(keys, stack);
  const std::span<c10::IValue> arguments = arguments_of(op, stack);
  check_devices(op, arguments);
  const c10::Device device = call_device(arguments);
  if (op.schema().name() == "c10d::barrier") synchronize(current_stream(device));
  // Gloo works on a thread of its own, perhaps after the caller has dropped its tensors.
  HostAliases aliases(HostAliases::Lifetime::keeps_originals);
  // NCCL takes these operators' tensors for flat buffers, whereas gloo would split their first dimension.
  const std::string& name = op.schema().name();
  const bool is_flat = name.starts_with("c10d::_") || name.ends_with("tensor_coalesced_");
  for (c10::IValue& value : arguments) {
    map_tensors(value, [&](const at::Tensor& tensor) {
      const at::AutoDispatchBelowADInplaceOrView below_autograd;
      return is_flat ? aliases.to_host(tensor).view(-1) : aliases.to_host(tensor);
    });
  }
  // The keys still say CUDA, so the process group takes its backend for CUDA.
  op.redispatchBoxed(keys, stack);
  for (c10::IValue& result : std::span(*stack).last(op.schema().returns().size()))
    map_tensors(result, [&](const at::Tensor& tensor) { return aliases.to_device(tensor, device); });
}

}  // namespace ferry::sim
