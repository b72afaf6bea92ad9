// Declares what the files of the simulated backend share. It is a PrivateUse1 backend that uses host memory.
//
// Nothing is registered by a static initialiser, because a clash there would abort the process. enable() can
// check first and throw instead.
#pragma once

#include <ATen/core/Generator.h>
#include <c10/core/Allocator.h>
#include <c10/core/Storage.h>

#include <cstdint>
#include <optional>

namespace ferry::sim {

inline constexpr c10::DeviceType kSim = c10::DeviceType::PrivateUse1;
inline constexpr int kMaxDevices = 64;

// devices.cpp

void register_devices(int devices);
[[nodiscard]] int device_count();
[[nodiscard]] c10::Device current_device();
void set_current_device(int index);

/// Returns `device` with its index filled in. Throws unless it exists.
[[nodiscard]] c10::Device existing(c10::Device device);

/// Returns the CPU generator behind a sim generator.
[[nodiscard]] at::Generator host_generator(const at::Generator& generator);

// memory.cpp

void set_memory_limit(std::optional<std::uint64_t> bytes);

/// Returns the allocator, which allocates on the current device.
[[nodiscard]] c10::Allocator* device_allocator();
[[nodiscard]] c10::Allocator* pinned_allocator();
[[nodiscard]] bool is_pinned(const void* pointer);

/// Rethrows `error`, and must be called from its catch block. If the host ran out of memory, this throws an
/// out-of-memory error for `device` instead.
[[noreturn]] void rethrow_for(c10::Device device, const c10::Error& error);

/// Hands the memory of a CPU storage to a device, without copying it.
[[nodiscard]] c10::DataPtr adopt(c10::Storage host, c10::Device device);

// kernels.cpp, autocast.cpp, autograd.cpp

void register_kernels();
void register_autocast();

/// Returns true once autograd has started its threads. It starts them only for the devices that exist at that
/// time.
[[nodiscard]] bool autograd_has_started();

}  // namespace ferry::sim
