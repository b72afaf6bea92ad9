#pragma once

#include <c10/util/Exception.h>

#include <utility>

#include "tensorferry/inventory.h"
#include "tensorferry/torch/fwd.h"

namespace ferry {

/// Every parameter, gradient and buffer, the tracked members of Movables, and the optimizer's state. C++
/// cannot see other members. Print it with ferry::to_text. A stray's row has `belongs_on`.
[[nodiscard]] Inventory audit(torch::nn::Module& module, const torch::optim::Optimizer* optimizer = nullptr);

/// If `error` is a device mismatch, adds the strays to its message. It never throws.
void add_strays(c10::Error& error, torch::nn::Module& module,
                const torch::optim::Optimizer* optimizer = nullptr) noexcept;

/// Returns `call()`. A device mismatch error passes through it with the strays added.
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

}  // namespace ferry
