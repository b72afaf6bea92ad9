// The one rule for bookkeeping tensors: step counters, an optimizer's scalars and settings, a scheduler's
// learning rates, and RNG state. They do not follow the weights to a new dtype, and some stay on the host.
//
// Callers only collect facts. roles.cpp infers them from a file, for the inventory and for `Edits::cast`, and
// Python reads them from live objects, for `ferry.to` and `ferry.audit`.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace ferry::detail {

/// The kind of object that holds a tensor.
enum class Holder : std::uint8_t {
  other,
  module,
  optimizer_state,     ///< The state that an optimizer keeps for one parameter.
  optimizer_settings,  ///< A parameter group, or the optimizer's defaults.
  scheduler,           ///< A learning rate scheduler.
  trainer,             ///< A trainer's record of its progress and scores.
  host_data,           ///< Something that only the CPU reads, such as the batch sizes of a packed sequence.
};

struct TensorFacts {
  Holder holder = Holder::other;
  std::string_view key{};  ///< The tensor's own key, which may be dotted. It is empty for an item of a list.
  std::string_view field{};  ///< Its name in the holder: "betas" for `betas/0` and "param_groups.0.betas.0".
  std::uint64_t elements = 0;
  std::size_t dimensions = 0;
  bool is_uint8 = false;
  bool on_cpu = false;
  bool fused = false;       ///< The option of the optimizer that the tensor belongs to.
  bool capturable = false;  ///< Likewise.
  bool in_file = false;     ///< The holder was inferred from names, and the optimizer's options are unknown.
};

/// True if the tensor seems to be the state of a random number generator.
[[nodiscard]] bool is_rng_state(const TensorFacts& tensor);

/// True if a cast has to leave the tensor as it is.
[[nodiscard]] bool keeps_dtype(const TensorFacts& tensor);

/// True if the tensor may be on the CPU wherever the weights are. Such a tensor has Role::bookkeeping, and a
/// move of live objects leaves it on the CPU, or brings it back there.
[[nodiscard]] bool stays_on_host(const TensorFacts& tensor);

/// True for a key in a file under which everything is Holder::host_data.
[[nodiscard]] bool names_host_data(std::string_view key);

}  // namespace ferry::detail
