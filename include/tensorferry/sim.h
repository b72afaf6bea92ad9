#pragma once

#include <cstdint>
#include <optional>

#include "tensorferry/error.h"

/// Simulated accelerators for LibTorch: `sim:0`, `sim:1`... hold real values and compute with the CPU's
/// kernels, but refuse to mix as GPUs do. Link `tensorferry::sim`.
///
///     ferry::sim::enable({.devices = 4});
///     model->to(torch::Device("sim:3"));
namespace ferry::sim {

struct Options {
  int devices = 4;
  /// Bytes per device. An allocation beyond them throws c10::OutOfMemoryError.
  std::optional<std::uint64_t> memory{};
};

/// Call it before the process's first backward pass. A later call can change `memory` but not `devices`.
/// Throws ferry::Error, and changes nothing, if it is too late or another PrivateUse1 backend is present.
void enable(const Options& options = {});

/// The bytes that tensors now hold on `sim:device`.
[[nodiscard]] std::uint64_t memory_allocated(int device);

/// The most that they have held since the start or the last reset.
[[nodiscard]] std::uint64_t max_memory_allocated(int device);
void reset_peak_memory_stats(int device);

}  // namespace ferry::sim
