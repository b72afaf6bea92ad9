// Defines the entry points: enable() for C++, and plain C functions for Python.
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <mutex>
#include <string>

#include "backend.h"
#include "fallback.h"
#include "tensorferry/sim.h"

namespace ferry::sim {
namespace {

void check_can_register() {
  const bool has_fallback =
      c10::Dispatcher::singleton().hasBackendFallbackForDispatchKey(c10::DispatchKey::PrivateUse1);
  if (c10::is_privateuse1_backend_registered() || at::isPrivateUse1HooksRegistered() ||
      c10::impl::hasDeviceGuardImpl(kSim) || has_fallback) {
    throw Error(ErrorKind::unsupported,
                "sim cannot be enabled: PyTorch allows one PrivateUse1 backend, and '" +
                    c10::get_privateuse1_backend() + "' is registered already.",
                "Use a process that does not import it.");
  }
  if (autograd_has_started()) {
    throw Error(
        ErrorKind::unsupported,
        "sim cannot be enabled after the first backward pass, when autograd fixes its set of devices.",
        "Enable it at the start of the program, or in conftest.py.");
  }
}

}  // namespace

void enable(const Options& options) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  if (options.devices < 1 || options.devices > kMaxDevices) {
    throw Error(ErrorKind::argument, c10::str("sim cannot have ", options.devices, " devices."),
                c10::str("Ask for 1 to ", kMaxDevices, "."));
  }
  if (device_count() == 0) {
    check_can_register();
    register_devices(options.devices);
    register_kernels();
    register_autocast();
  } else if (device_count() != options.devices) {
    throw Error(
        ErrorKind::unsupported,
        c10::str("sim is enabled already with devices=", device_count(), ", which is fixed for the process."),
        c10::str("Start another one for devices=", options.devices, "."));
  }
  set_memory_limit(options.memory);
}

}  // namespace ferry::sim

// Python calls these through ctypes. They must not throw, so the caller checks device indices first.
extern "C" {

/// Returns null on success. Otherwise it returns the error's cause and sets `remedy`, and both strings are
/// valid until the thread's next call. A negative `memory` means no limit.
const char* ferry_sim_enable(int devices, std::int64_t memory, bool* bad_argument,
                             const char** remedy) noexcept {
  thread_local std::optional<ferry::Error> failure;
  try {
    ferry::sim::enable({devices, memory < 0 ? std::nullopt : std::optional<std::uint64_t>(memory)});
    return nullptr;
  } catch (const ferry::Error& error) {
    failure = error;
  } catch (const std::exception& error) {
    failure.emplace(ferry::ErrorKind::unsupported, error.what());
  }
  *bad_argument = failure->kind() == ferry::ErrorKind::argument;
  *remedy = failure->remedy().c_str();
  return failure->cause().c_str();
}

int ferry_sim_current_device() { return ferry::sim::current_device().index(); }
void ferry_sim_set_device(int device) { ferry::sim::set_current_device(device); }
std::uint64_t ferry_sim_memory_allocated(int device) { return ferry::sim::memory_allocated(device); }
std::uint64_t ferry_sim_max_memory_allocated(int device) { return ferry::sim::max_memory_allocated(device); }
void ferry_sim_reset_peak_memory_stats(int device) { ferry::sim::reset_peak_memory_stats(device); }
}
