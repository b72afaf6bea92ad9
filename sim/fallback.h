// These fallback kernels run nearly every operator.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <span>
#include <string>

namespace ferry::sim {

/// Checks the arguments' devices by CUDA's rules, then runs the CPU's kernel on aliases of their memory.
void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack);

/// Works like run_on_host() without the check, for copies, whose arguments may be on different devices.
void copy_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack);

/// Works like copy_on_host(), but leaves the results on the CPU. It serves queries about a tensor.
void describe_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack);

/// Serves an operator that has a generic kernel, which takes tensors on several devices, such as a foreach.
void run_on_host_or_decompose(const c10::OperatorHandle& op, torch::jit::Stack* stack);

/// Runs the generic kernel that is made of other operators, whose derivatives autograd knows.
void decompose(const c10::OperatorHandle& op, torch::jit::Stack* stack);

/// Throws, since only a real GPU could run the operator.
[[noreturn]] void refuse(const c10::OperatorHandle& op, torch::jit::Stack* stack);

/// Runs a collective of torch.distributed on aliases of the memory, which gloo takes for CPU tensors.
/// collectives.cpp defines it.
void communicate_on_host(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack);

/// Returns the device of a call: its device argument, or else the device of its first simulated tensor. Only
/// a generator brings a call that has neither here.
[[nodiscard]] c10::Device call_device(std::span<const c10::IValue> arguments);

/// Returns the library in which kernels for a namespace and a key are registered. routing.cpp defines it.
[[nodiscard]] torch::Library& library(const std::string& space, c10::DispatchKey key);

// device_rules.cpp

[[nodiscard]] bool are_on_one_device(std::span<const c10::IValue> arguments);

/// Throws if CUDA's kernel would refuse the devices of these arguments.
void check_devices(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments);

[[nodiscard]] inline bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

/// Returns true for a list of tensors, or a list of such lists.
[[nodiscard]] inline bool holds_tensors(const c10::IValue& value) {
  if (!value.isList() || value.toListRef().empty()) return false;
  const c10::IValue& first = value.toListRef().front();
  return first.isTensor() || first.isNone() || first.isList();
}

/// Replaces a tensor, or each tensor of a list, by the result of `convert`. Leaves other values alone.
template <typename Convert>
void map_tensors(c10::IValue& value, const Convert& convert) {  // NOLINT(misc-no-recursion)
  if (value.isTensor()) {
    value = convert(value.toTensor());
  } else if (holds_tensors(value)) {
    // The list is copied, because it may belong to the caller.
    c10::impl::GenericList list = value.toList().copy();
    for (std::size_t i = 0; i < list.size(); ++i) {
      c10::IValue item = list.get(i);
      map_tensors(item, convert);
      list.set(i, std::move(item));
    }
    value = list;
  }
}

template <typename Visit>
void for_each_tensor(const c10::IValue& value, const Visit& visit) {  // NOLINT(misc-no-recursion)
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (!holds_tensors(value)) return;
  for (const c10::IValue& item : value.toListRef()) for_each_tensor(item, visit);
}

}  // namespace ferry::sim
