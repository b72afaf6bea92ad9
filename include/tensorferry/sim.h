#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "tensorferry/error.h"

/// This namespace gives LibTorch simulated accelerators. The devices `sim:0`, `sim:1` and so on hold real
/// values and compute with the CPU's kernels. Like GPUs, they refuse an operation on tensors from different
/// devices. Link `tensorferry::sim`.
///
///     ferry::sim::enable({.devices = 4});
///     model->to(torch::Device("sim:3"));
///
/// With `.device_type = "cuda"` the devices are named `cuda:0` and so on, and unchanged CUDA code runs on
/// them.
namespace ferry::sim {

/// Says which devices enable() simulates.
struct Options {
  int devices = 4;  ///< This is the number of devices.
  /// If this is set, each device has this many bytes. An allocation beyond them throws c10::OutOfMemoryError.
  std::optional<std::uint64_t> memory{};
  /// This is "sim" for devices of their own type, or "cuda" for devices that take the place of any real GPUs.
  std::string device_type = "sim";
};

/// Registers the devices. Call it before the process's first backward pass. A later call can change `memory`
/// and nothing else. Throws ferry::Error, and changes nothing, if it is too late or another PrivateUse1
/// backend is present.
void enable(const Options& options = {});

/// Returns the number of bytes that tensors now hold on the device with this index.
[[nodiscard]] std::uint64_t memory_allocated(int device);

/// Returns the peak of memory_allocated() since the start or the last reset.
[[nodiscard]] std::uint64_t max_memory_allocated(int device);
/// Resets the peak to the amount that is allocated now.
void reset_peak_memory_stats(int device);

}  // namespace ferry::sim
