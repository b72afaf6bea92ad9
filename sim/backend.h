// Declares what the files of the simulated backend share. The backend keeps its tensors in host memory, and
// serves either as the PrivateUse1 device type, which it names "sim", or in place of CUDA.
//
// Nothing is registered by a static initialiser, because a clash there would abort the process. enable() can
// check first and throw instead.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <c10/core/Allocator.h>
#include <c10/core/Storage.h>
#include <torch/version.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#define FERRY_TORCH_AT_LEAST(minor) (TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= (minor))

namespace ferry::sim {

inline constexpr int kMaxDevices = 64;

// devices.cpp

void register_devices(c10::DeviceType type, int devices);
[[nodiscard]] c10::DeviceType simulated_type();
[[nodiscard]] inline bool simulates_cuda() { return simulated_type() == c10::DeviceType::CUDA; }
[[nodiscard]] inline bool is_simulated(c10::Device device) { return device.type() == simulated_type(); }

/// Returns the dispatch key of a functionality, such as Dense or Sparse, for the simulated type.
[[nodiscard]] c10::DispatchKey simulated_key(c10::DispatchKey functionality);

/// Returns the number of devices that were enabled, which is 0 before enable().
[[nodiscard]] int device_count();

/// Leaves only the first `visible` devices usable, as CUDA_VISIBLE_DEVICES does. With `fold`, a higher index
/// stands for one of those instead of being an error.
void limit_devices(int visible, bool fold);
[[nodiscard]] int visible_device_count();

[[nodiscard]] c10::Device current_device();
void set_current_device(int index);

/// Returns `device` with its index filled in. Throws unless it exists.
[[nodiscard]] c10::Device existing(c10::Device device);

/// Records that this process uses its devices. Throws if it is a fork of one that did, where CUDA fails too.
void use_devices();
[[nodiscard]] bool is_in_bad_fork();

/// Throws the error for something that only a real GPU can do.
[[noreturn]] void cannot_simulate(std::string_view what);

// hooks.cpp

/// Makes sure that the real CUDA runtime finds no GPU. Returns false if the process has used one already.
[[nodiscard]] bool hide_real_gpus();
void register_hooks();

// generators.cpp

void make_default_generators();
[[nodiscard]] const at::Generator& default_generator(c10::Device device);
[[nodiscard]] at::Generator new_generator(c10::Device device);

/// Makes new_generator() return the default generators for now, which is how Python gets objects for them.
void lend_default_generators(bool lend);

/// Runs `draw`, which takes random numbers for `device` from the CPU generator that it is given, or from the
/// CPU's default one if it is given none. `generator` is the one that the caller passed, if any.
void draw_on_host(c10::Device device, const std::optional<at::Generator>& generator,
                  const std::function<void(const std::optional<at::Generator>&)>& draw);

// memory.cpp

/// Python reads this structure through ctypes, so its fields keep their order.
struct MemoryStats {
  struct Counter {
    std::uint64_t current, peak, allocated, freed;
  };
  Counter bytes;
  Counter blocks;
  std::uint64_t failures;
  std::uint64_t capacity;
};

[[nodiscard]] MemoryStats memory_stats(int device);
void reset_accumulated_memory_stats(int device);
void set_memory_limit(std::optional<std::uint64_t> bytes);
void set_memory_fraction(int device, double fraction);

/// Keeps `*peak`, which other processes may share, at or above the bytes that are in use on the device.
void report_peak_to(int device, std::uint64_t* peak);

/// Returns the allocator, which allocates on the current device.
[[nodiscard]] c10::Allocator* device_allocator();
void resize_storage(const c10::Storage& storage, std::size_t size);

/// Rethrows `error`, and must be called from its catch block. If the host ran out of memory, this throws an
/// out-of-memory error for `device` instead.
[[noreturn]] void rethrow_for(c10::Device device, const c10::Error& error);

/// Hands the memory of a CPU storage to a device, without copying it.
[[nodiscard]] c10::DataPtr adopt(c10::Storage host, c10::Device device);

// pinned.cpp

void remove_real_pinned_allocator();
[[nodiscard]] c10::Allocator* pinned_allocator();
[[nodiscard]] bool is_pinned(const void* pointer);

/// Makes memory that exists count as pinned, as cudaHostRegister does. A size of 0 undoes that.
void set_pinned(const void* pointer, std::size_t size);

// collectives.cpp

void register_ddp_timer();

/// Gives a device the name by which all the processes of a run know it. Ranks may share one that has none.
void identify_device(int device, std::string identity);

// routing.cpp, kernels.cpp, accelerator_kernels.cpp, autocast.cpp, autograd.cpp

void register_kernels();
void register_basic_kernels();
void register_accelerator_kernels();
void register_autocast();

/// Takes over the compiled CUDA kernels of the operators that were defined since the last call.
/// `has_device_code` says that the library which defined them holds code for a GPU.
void route_new_operators(bool has_device_code);

/// Returns true once autograd has started its threads. It starts them only for the devices that exist at that
/// time.
[[nodiscard]] bool autograd_has_started();

}  // namespace ferry::sim
