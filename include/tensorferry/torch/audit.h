#pragma once

#include <c10/util/Exception.h>

#include <exception>
#include <utility>

#include "tensorferry/inventory.h"
#include "tensorferry/torch/fwd.h"

namespace ferry {

/// Lists every parameter, gradient and buffer of a module, the members that its Movable modules track, and
/// the optimizer's state. C++ cannot see other members. Print the result with to_text(). A stray, which is a
/// tensor on another device than the weights that it belongs with, has TensorRow::belongs_on set.
[[nodiscard]] Inventory audit(torch::nn::Module& module, const torch::optim::Optimizer* optimizer = nullptr);

/// If `error` is a device mismatch, adds the module's stray tensors to its message. It never throws.
void add_strays(c10::Error& error, torch::nn::Module& module,
                const torch::optim::Optimizer* optimizer = nullptr) noexcept;

/// Returns `call()`. If that throws a device mismatch error, the strays are added to its message.
///
///     at::Tensor loss = ferry::explain(*model, [&] { return model->forward(batch); });
template <typename Call>
decltype(auto) explain(torch::nn::Module& module, Call&& call,
                       const torch::optim::Optimizer* optimizer = nullptr) {
  try {
    return std::forward<Call>(call)();
  } catch (c10::Error& error) {
    add_strays(error, module, optimizer);
    throw;
  }
}

/// Lists a TorchScript module's parameters, buffers and other attributes. The constants of its code are
/// listed under the path `<constants>`.
[[nodiscard]] Inventory audit(const torch::jit::Module& module);

/// If `error` is a device mismatch, adds the strays to its message, and the other devices that the code
/// names. The interpreter throws c10::Error or, in older versions, std::runtime_error. This never throws.
void add_strays(std::exception& error, const torch::jit::Module& module) noexcept;

/// Returns `call()`. If that throws a device mismatch error, add_strays() explains it.
template <typename Call>
decltype(auto) explain(const torch::jit::Module& module, Call&& call) {
  try {
    return std::forward<Call>(call)();
  } catch (std::exception& error) {
    add_strays(error, module);
    throw;
  }
}

}  // namespace ferry
