#include "inventory/bookkeeping.h"

#include "inventory/names.h"

namespace ferry::detail {
namespace {

/// The size of what `torch.get_rng_state()` returns.
constexpr std::uint64_t kCpuRngBytes = 5056;

bool is_byte_vector(const TensorFacts& tensor) { return tensor.is_uint8 && tensor.dimensions == 1; }

/// Optimizers read these scalars on the CPU, because reading them from a device would wait for it.
bool is_host_scalar(const TensorFacts& tensor) {
  return tensor.holder == Holder::optimizer_state && tensor.elements == 1 &&
         is_among(tensor.field, {"step", "mu_product"});
}

/// These scalars have a precision of their own, whatever the parameter's dtype is. `t` is the step size of
/// L-BFGS, which is usually the learning rate itself.
bool is_optimizer_scalar(const TensorFacts& tensor) {
  return is_host_scalar(tensor) || (tensor.holder == Holder::optimizer_state && tensor.elements == 1 &&
                                    is_among(tensor.field, {"eta", "mu", "lr", "t"}));
}

bool is_setting(const TensorFacts& tensor) {
  if (tensor.holder == Holder::optimizer_settings) return true;
  // In a file, a scheduler's state may lie inside the optimizer's or the trainer's.
  const bool may_be_scheduler =
      tensor.holder == Holder::scheduler ||
      (tensor.in_file && (tensor.holder == Holder::optimizer_state || tensor.holder == Holder::trainer));
  return may_be_scheduler &&
         is_among(tensor.field, {"base_lrs", "_last_lr", "max_lrs", "min_lrs", "default_min_lr", "eta_min"});
}

/// True for the settings that PyTorch's optimizers and schedulers accept as CPU tensors. Any other tensor in
/// a parameter group is taken for state that the optimizer adds to, such as a running sum.
bool is_hyperparameter(const TensorFacts& tensor) {
  if (tensor.holder != Holder::optimizer_settings) return is_setting(tensor);
  return tensor.elements == 1 &&
         is_among(tensor.field, {"lr", "initial_lr", "max_lr", "min_lr", "swa_lr", "betas", "eps",
                                 "weight_decay", "momentum", "base_momentum", "max_momentum", "dampening"});
}

/// A step counter is often a float, which would stop counting at 256 in bfloat16.
bool is_step_counter(const TensorFacts& tensor) {
  // A weight or a step size may have the name too. `ferry.to` casts those, as `Module.to` does. A file cannot
  // tell them from a counter, and there a narrowed counter is lost for good.
  return tensor.in_file && tensor.elements == 1 && is_among(last_part(tensor.key), {"step", "global_step"});
}

/// A file says less than live objects do, so these looser signs are enough not to report a stray.
bool looks_like_bookkeeping(const TensorFacts& tensor) {
  if (names_host_data(tensor.key)) return true;
  // In a model, "generator" before a dot is a submodule, as in a GAN.
  const std::string_view name = tensor.holder == Holder::module ? last_part(tensor.key) : tensor.key;
  if (is_byte_vector(tensor) && has_word(name, {"generator", "random"})) return true;
  if (tensor.elements != 1 || tensor.dimensions > 1) return false;
  if (tensor.holder == Holder::optimizer_state)
    return has_word(tensor.field, {"step", "steps", "mu", "eta", "lr"});
  if (tensor.holder == Holder::scheduler || tensor.holder == Holder::trainer) return true;
  if (is_among(tensor.key, {"step", "global_step", "epoch", "iteration"})) return true;
  // What remains is a loss or a score beside the model. PyTorch mixes CPU scalars with tensors on any device.
  return tensor.holder == Holder::other && tensor.dimensions == 0 && tensor.on_cpu;
}

}  // namespace

bool is_rng_state(const TensorFacts& tensor) {
  const auto names_rng_state = [](std::string_view name) {
    return has_word(name, {"rng", "random_state", "random_states", "randomstate", "randomstates", "gen_state",
                           "gen_states", "genstate", "genstates", "generator_state", "generator_states",
                           "generatorstate", "generatorstates"});
  };
  return is_byte_vector(tensor) &&
         (tensor.elements == kCpuRngBytes || names_rng_state(tensor.key) || names_rng_state(tensor.field));
}

bool keeps_dtype(const TensorFacts& tensor) {
  return is_setting(tensor) || is_optimizer_scalar(tensor) || is_step_counter(tensor);
}

bool stays_on_host(const TensorFacts& tensor) {
  if (tensor.holder == Holder::host_data || is_rng_state(tensor)) return true;
  if (tensor.in_file) {  // `load_state_dict` puts an optimizer's scalars where the optimizer needs them.
    return is_setting(tensor) || is_optimizer_scalar(tensor) || looks_like_bookkeeping(tensor);
  }
  // A fused step needs its scalars on the device, and a capturable step needs its settings there too.
  return tensor.on_cpu && !tensor.capturable &&
         (is_hyperparameter(tensor) || (is_host_scalar(tensor) && !tensor.fused));
}

bool names_host_data(std::string_view key) {
  return has_word(key, {"rng"}) || key.find(".quant_state.") != std::string_view::npos ||
         is_among(last_part(key),
                  {"batch_sizes", "_extra_state", "random_state", "random_states", "_frozen_fingerprints"});
}

}  // namespace ferry::detail
