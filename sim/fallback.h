// These fallback kernels run nearly every operator.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace ferry::sim {

/// Checks the arguments' devices by CUDA's rules, then runs the CPU's kernel on aliases of their memory.
void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack);

/// Works like run_on_host() without the check, for copies, whose arguments may be on different devices.
void copy_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack);

/// Works like copy_on_host(), but leaves the results on the CPU. It serves queries about a tensor.
void describe_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack);

/// Replaces a tensor, or each tensor of a list, by the result of `convert`. Leaves other values alone.
template <typename Convert>
void map_tensors(c10::IValue& value, const Convert& convert) {
  if (value.isTensor()) {
    value = convert(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    // The list is copied, because it may belong to the caller.
    c10::impl::GenericList list = value.toList().copy();
    for (std::size_t i = 0; i < list.size(); ++i) {
      if (list.get(i).isTensor()) list.set(i, convert(list.get(i).toTensor()));
    }
    value = list;
  }
}

template <typename Visit>
void for_each_tensor(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (!value.isTensorList() && !value.isOptionalTensorList()) return;
  for (const c10::IValue& item : value.toListRef()) {
    if (item.isTensor() && item.toTensor().defined()) visit(item.toTensor());
  }
}

}  // namespace ferry::sim
