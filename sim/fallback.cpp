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

bool is_linear_algebra(const c10::OperatorHandle& op) {
  return op.schema().name().find("linalg") != std::string::npos;
}

/// A real GPU makes the host wait where it needs a value, or a size that depends on values.
bool waits_for_device(const c10::OperatorHandle& op) {
  return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape) ||
         is_linear_algebra(op);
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

/// Returns float16 or bfloat16 if a tensor among the arguments has that type.
std::optional<at::ScalarType> low_precision_of(std::span<const c10::IValue> arguments) {
  std::optional<at::ScalarType> found;
  for (const c10::IValue& value : arguments) {
    for_each_tensor(value, [&](const at::Tensor& tensor) {
      if (tensor.scalar_type() == at::kHalf || tensor.scalar_type() == at::kBFloat16)
        found = tensor.scalar_type();
    });
  }
  return found;
}

bool lacks_dtype(const c10::Error& error) {
  return error.msg().find("not implemented for '") != std::string::npos;
}

void convert(std::span<c10::IValue> values, at::ScalarType from, at::ScalarType to) {
  for (c10::IValue& value : values) {
    map_tensors(value, [&](const at::Tensor& tensor) {
      return tensor.defined() && tensor.scalar_type() == from ? tensor.to(to) : tensor;
    });
  }
}

/// Nearly all of CUDA's kernels take half precision, but for linear algebra. Where the CPU's does not, it
/// computes in float32.
void call_in_any_precision(const c10::OperatorHandle& op, torch::jit::Stack* stack, c10::Device device) {
  const std::span<c10::IValue> arguments = arguments_of(op, stack);
  const std::optional<at::ScalarType> low = low_precision_of(arguments);
  if (!low || op.schema().is_mutable() || is_linear_algebra(op)) return call_kernel(op, stack, device);
  torch::jit::Stack again(*stack);
  try {
    return call_kernel(op, stack, device);
  } catch (const c10::Error& error) {
    if (!lacks_dtype(error)) throw;
  }
  *stack = std::move(again);
  convert(arguments_of(op, stack), *low, at::kFloat);
  call_kernel(op, stack, device);
  convert(std::span(*stack).last(op.schema().returns().size()), at::kFloat, *low);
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
    call_in_any_precision(op, stack, device);
  } catch (c10::Error& error) {
    if (lacks_dtype(error))
      error.add_context("A simulated device has the CPU's kernels. A real GPU may take this dtype.");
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

}  // namespace ferry::sim
