#include "fallback.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include <span>

#include "backend.h"
#include "host_aliases.h"

namespace ferry::sim {
namespace {

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

/// Returns the device of a call, which is its device argument or else the device of its first sim tensor.
c10::Device call_device(std::span<const c10::IValue> arguments) {
  std::optional<c10::Device> found;
  for (const c10::IValue& value : arguments) {
    if (value.isDevice())
      return value.toDevice().type() == kSim ? existing(value.toDevice()) : value.toDevice();
    for_each_tensor(value, [&](const at::Tensor& tensor) {
      if (!found && tensor.device().type() == kSim) found = tensor.device();
    });
  }
  return found.value_or(current_device());
}

/// The indices of `x[indices]` may be on the CPU, but not on some other device than `x`.
void check_indices(const c10::IValue& indices, const at::Tensor& indexed) {
  for_each_tensor(indices, [&](const at::Tensor& index) {
    TORCH_CHECK(index.is_cpu() || index.device() == indexed.device(),
                "indices should be either on cpu or on the same device as the indexed tensor (",
                indexed.device(), ")");
  });
}

/// A 0-dimensional CPU tensor counts as a scalar, unless it is an output or a kernel uses it as an index.
bool is_cpu_scalar(const at::Tensor& tensor, const c10::Argument& argument) {
  if (!tensor.is_cpu() || tensor.dim() != 0 || is_written(argument)) return false;
  return argument.name() != "index" && (argument.name() != "target" || tensor.is_floating_point());
}

void check_devices(const c10::FunctionSchema& schema, std::span<const c10::IValue> arguments) {
  std::optional<c10::Device> common;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const c10::Argument& argument = schema.arguments()[i];
    if (arguments[i].isOptionalTensorList() && argument.name() == "indices" && arguments[0].isTensor()) {
      check_indices(arguments[i], arguments[0].toTensor());
      continue;
    }
    for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
      if (is_cpu_scalar(tensor, argument)) return;
      if (!common) common = tensor.device();
      TORCH_CHECK(tensor.device() == common,
                  "Expected all tensors to be on the same device, but found at least two devices, ", *common,
                  " and ", tensor.device(), "! (when checking argument for argument ", argument.name(),
                  " in method ", schema.name(), ")");
    });
  }
}

void call_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack, c10::Device device) {
  const c10::FunctionSchema& schema = op.schema();
  const std::span<c10::IValue> arguments = std::span(*stack).last(schema.arguments().size());

  HostAliases aliases;
  c10::SmallVector<at::Tensor, 4> written;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    c10::IValue& value = arguments[i];
    if (is_written(schema.arguments()[i]))
      for_each_tensor(value, [&](const at::Tensor& tensor) { written.push_back(tensor); });
    map_tensors(value, [&](const at::Tensor& tensor) { return aliases.to_host(tensor); });
    if (value.isDevice() && value.toDevice().type() == kSim) value = c10::Device(c10::DeviceType::CPU);
    if (value.isGenerator()) value = host_generator(value.toGenerator());
  }
  try {
    // Autograd and autocast have already run on the sim tensors, and must not run again on the aliases.
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastCPU);
    op.callBoxed(stack);
  } catch (const c10::Error& error) {
    if (device.type() == kSim) rethrow_for(device, error);
    throw;
  }
  for (const at::Tensor& tensor : written) aliases.write_back(tensor);
  for (c10::IValue& result : std::span(*stack).last(schema.returns().size())) {
    map_tensors(result, [&](const at::Tensor& tensor) { return aliases.to_device(tensor, device); });
  }
}

}  // namespace

void copy_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  call_on_host(op, stack, call_device(std::span(*stack).last(op.schema().arguments().size())));
}

void describe_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  call_on_host(op, stack, c10::DeviceType::CPU);
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  check_devices(op.schema(), std::span(*stack).last(op.schema().arguments().size()));
  copy_on_host(op, stack);
}

}  // namespace ferry::sim
