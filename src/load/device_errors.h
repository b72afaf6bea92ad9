// Recognises PyTorch's errors about devices. They have no type of their own, and their wording differs by
// operator, backend and version.
#pragma once

#include <cstdint>
#include <string_view>

namespace ferry::detail {

/// What an error message says is wrong.
enum class DeviceProblem : std::uint8_t {
  none,          ///< It is about something else, such as dtypes.
  mismatch,      ///< Tensors that have to be on one device are not.
  generator,     ///< A random number generator is on another device than the tensor that it is to fill.
  needs_host,    ///< A tensor has to be on the CPU, as sequence lengths and the source of a numpy array do.
  rng_state,     ///< RNG state is no byte tensor on the CPU. The message is the same for a wrong dtype.
  needs_device,  ///< A tensor on the CPU was given to a kernel or a collective that runs only on a device.
  no_values,     ///< The values of a meta tensor were asked for.
  replicas,      ///< The module in a DataParallel is not on the first of its devices.
  storage,       ///< A tensor was to view a storage that is on another device.
};

[[nodiscard]] DeviceProblem device_problem(std::string_view message);

/// Returns true if `message` says that tensors are on different devices, and not merely of different dtypes.
[[nodiscard]] inline bool is_device_mismatch(std::string_view message) {
  return device_problem(message) == DeviceProblem::mismatch;
}

}  // namespace ferry::detail
