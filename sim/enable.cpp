// Checks that the backend can be registered, and registers it.
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <mutex>
#include <string>

#include "backend.h"
#include "fallback.h"
#include "tensorferry/sim.h"

namespace ferry::sim {
namespace {

c10::DeviceType parse_device_type(const std::string& name) {
  if (name == "cuda") return c10::DeviceType::CUDA;
  if (name == "sim") return c10::DeviceType::PrivateUse1;
  throw Error(ErrorKind::argument, c10::str("The device type '", name, "' cannot be simulated."),
              R"(Ask for "sim" or "cuda".)");
}

void check_can_register(c10::DeviceType type) {
  const bool has_fallback =
      c10::Dispatcher::singleton().hasBackendFallbackForDispatchKey(c10::DispatchKey::PrivateUse1);
  // Such a backend would also stay PyTorch's accelerator, beside simulated CUDA.
  if (c10::is_privateuse1_backend_registered() || at::isPrivateUse1HooksRegistered() ||
      c10::impl::hasDeviceGuardImpl(c10::DeviceType::PrivateUse1) || has_fallback) {
    throw Error(ErrorKind::unsupported,
                "sim cannot be enabled: PyTorch allows one PrivateUse1 backend, and '" +
                    c10::get_privateuse1_backend() + "' is registered already.",
                "Use a process that does not import it.");
  }
  constexpr const char* kEnableEarlier = "Enable it at the start of the program, or in conftest.py.";
  if (autograd_has_started()) {
    throw Error(
        ErrorKind::unsupported,
        "sim cannot be enabled after the first backward pass, when autograd fixes its set of devices.",
        kEnableEarlier);
  }
  if (type == c10::DeviceType::CUDA && !hide_real_gpus()) {
    throw Error(ErrorKind::unsupported, "CUDA cannot be simulated in a process that has used a real GPU.",
                kEnableEarlier);
  }
}

[[noreturn]] void fail_fixed(const std::string& enabled, const std::string& wanted) {
  throw Error(ErrorKind::unsupported,
              c10::str("sim is enabled already with ", enabled, ", which is fixed for the process."),
              c10::str("Start another one for ", wanted, "."));
}

}  // namespace

void enable(const Options& options) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  const c10::DeviceType type = parse_device_type(options.device_type);
  if (options.devices < 1 || options.devices > kMaxDevices) {
    throw Error(ErrorKind::argument, c10::str("sim cannot have ", options.devices, " devices."),
                c10::str("Ask for 1 to ", kMaxDevices, "."));
  }
  if (device_count() == 0) {
    check_can_register(type);
    register_devices(type, options.devices);
    register_kernels();
    // PyTorch's own autocast serves for CUDA.
    if (!simulates_cuda()) register_autocast();
    if (simulates_cuda()) register_ddp_timer();
  } else if (type != simulated_type()) {
    fail_fixed(c10::str("device_type='", simulated_type(), "'"), "device_type='" + options.device_type + "'");
  } else if (device_count() != options.devices) {
    fail_fixed(c10::str("devices=", device_count()), c10::str("devices=", options.devices));
  }
  set_memory_limit(options.memory);
}

}  // namespace ferry::sim
