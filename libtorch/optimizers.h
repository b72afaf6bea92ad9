// Converts the state of LibTorch's optimizers to and from the layout of Python's `state_dict()`.
#pragma once

#include <functional>
#include <string>

#include "tensorferry/torch/fwd.h"
#include "tensorferry/torch/value.h"

namespace ferry::detail {

[[nodiscard]] Value optimizer_state_dict(const torch::optim::Optimizer& optimizer);

/// Checks `saved` against the optimizer, and changes nothing. Returns a function that restores the state, to
/// be called once the parameters are on their devices. Errors name `file`.
[[nodiscard]] std::function<void()> prepare_optimizer(torch::optim::Optimizer& optimizer, const Value& saved,
                                                      const std::string& file);

/// Calls `visit(path, tensor, its parameter)` for each tensor of the state.
void for_each_state_tensor(
    const torch::optim::Optimizer& optimizer,
    const std::function<void(const std::string&, at::Tensor&, const at::Tensor&)>& visit);

}  // namespace ferry::detail
