// What the files of the simulated backend share. It is a PrivateUse1 backend whose memory is the host's.
//
// Nothing is registered by a static initialiser: a clash there would abort the process, where enable() can
// check first and throw.
#pragma once

#include <ATen/core/Generator.h>
#include <c10/core/Allocator.h>
#include <c10/core/Storage.h>

#include <cstdint>
#include <optional>

namespace ferry::sim {

inline constexpr c10::DeviceType kSim = c10::DeviceType::PrivateUse1;
inline constexpr int kMostDevices = 64;

// devices.cpp

void register_devices(int devices);
[[nodiscard]] int device_count();
[[nodiscard]] c10::Device current_device();
void set_current_device(int index);

/// `device` with its index filled in. Throws unless it exists.
[[nodiscard]] c10::Device existing(c10::Device device);

/// The CPU generator that does the work of a sim generator.
[[nodiscard]] at::Generator host_generator(const at::Generator& generator);

// memory.cpp

void set_memory_limit(std::optional<std::uint64_t> bytes);

/// Allocates on the current device.
[[nodiscard]] c10::Allocator* device_allocator();
[[nodiscard]] c10::Allocator* pinned_allocator();
[[nodiscard]] bool is_pinned(const void* pointer);

/// Call it while handling `error`. Throws it again, as the device's lack of memory if it is the host's.
[[noreturn]] void rethrow_for(c10::Device device, const c10::Error& error);

/// Makes the memory of a CPU storage a device's, without a copy.
[[nodiscard]] c10::DataPtr adopt(c10::Storage host, c10::Device device);

// kernels.cpp, autocast.cpp, autograd.cpp

void register_kernels();
void register_autocast();

/// True once autograd has started its threads, which it does for the devices that exist at that moment.
[[nodiscard]] bool autograd_has_started();

}  // namespace ferry::sim
