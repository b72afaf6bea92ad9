// Answers the questions that PyTorch's generic code asks of an accelerator through its hooks.
#include <ATen/core/GeneratorForPrivateuseone.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/MPSHooksInterface.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/detail/XPUHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <cstdlib>
#include <new>
#include <string>

#include "backend.h"

namespace ferry::sim {
namespace {

// Some of these functions are virtual only in later versions of PyTorch, so none says `override`.
// NOLINTBEGIN(modernize-use-override,readability-identifier-naming)
template <typename Interface>
struct CommonHooks : Interface {
  void init() const {}
  bool isBuilt() const { return true; }
  bool isAvailable() const { return true; }
  bool hasPrimaryContext(c10::DeviceIndex device) const { return device < visible_device_count(); }

  c10::DeviceIndex deviceCount() const { return static_cast<c10::DeviceIndex>(device_count()); }
  c10::DeviceIndex getCurrentDevice() const { return sim::current_device().index(); }
  void setCurrentDevice(c10::DeviceIndex device) const { set_current_device(device); }
  c10::DeviceIndex exchangeDevice(c10::DeviceIndex device) const {
    const c10::DeviceIndex old = getCurrentDevice();
    set_current_device(device);
    return old;
  }
  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex device) const { return exchangeDevice(device); }
  c10::Device getDeviceFromPtr(void* /*pointer*/) const { return sim::current_device(); }

  bool isPinnedPtr(const void* pointer) const { return is_pinned(pointer); }
  c10::Allocator* getPinnedMemoryAllocator() const { return pinned_allocator(); }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const {
    return default_generator({simulated_type(), device});
  }
  at::Generator getNewGenerator(c10::DeviceIndex device) const {
    return new_generator({simulated_type(), device});
  }
};
// NOLINTEND(modernize-use-override,readability-identifier-naming)

struct SimHooks final : CommonHooks<at::PrivateUse1HooksInterface> {
  void resizePrivateUse1Bytes(const c10::Storage& storage, std::size_t size) const override {
    resize_storage(storage, size);
  }
};

/// The interface's own answers about cuDNN, MAGMA and the other libraries are that there are none.
struct CudaHooks final : CommonHooks<at::CUDAHooksInterface> {
  bool hasCUDA() const override { return true; }
  int getNumGPUs() const override { return device_count(); }
  c10::DeviceIndex current_device() const override { return getCurrentDevice(); }
  c10::Allocator* getCUDADeviceAllocator() const override { return device_allocator(); }
  std::string showConfig() const override { return "  - CUDA is simulated by tensorferry\n"; }
  void deviceSynchronize(c10::DeviceIndex device) const override {
    c10::impl::getDeviceGuardImpl(c10::DeviceType::CUDA)->synchronizeDevice(device);
  }
  std::int64_t cuFFTGetPlanCacheMaxSize(c10::DeviceIndex /*device*/) const override { return 0; }
  std::int64_t cuFFTGetPlanCacheSize(c10::DeviceIndex /*device*/) const override { return 0; }
  void cuFFTSetPlanCacheMaxSize(c10::DeviceIndex /*device*/, std::int64_t /*size*/) const override {}
  void cuFFTClearPlanCache(c10::DeviceIndex /*device*/) const override {}
};

/// PyTorch asks its registry for CUDA's hooks only once, during `import torch`, and keeps that object for
/// good. A program that enables the simulation has nearly always imported torch by then, so the registry
/// cannot serve. The object is therefore ended, and ours is made in its storage. Hooks have no data, so any
/// such object has room for ours, and PyTorch reaches it only through virtual calls, also to destroy it.
template <typename Hooks, typename Interface>
void replace_hooks(const Interface& registered) {
  static_assert(sizeof(Hooks) == sizeof(Interface));
  auto* const hooks = const_cast<Interface*>(&registered);
  hooks->~Interface();
  new (hooks) Hooks;
}

/// PyTorch refuses to have two accelerators built in. So on a Mac, or in a build for Intel's GPUs, the other
/// one gets the interface's own answers, which are that it is absent.
void replace_cuda_hooks() {
  replace_hooks<CudaHooks>(at::detail::getCUDAHooks());
  replace_hooks<at::MPSHooksInterface>(at::detail::getMPSHooks());
  replace_hooks<at::XPUHooksInterface>(at::detail::getXPUHooks());
}

}  // namespace

bool hide_real_gpus() {
  // CUDA reads this variable when it is first asked for its devices, and keeps the answer for the process.
  constexpr const char* kVariable = "CUDA_VISIBLE_DEVICES";
  // NOLINTBEGIN(concurrency-mt-unsafe)
  const char* const value = std::getenv(kVariable);
  const std::optional<std::string> saved =
      value == nullptr ? std::nullopt : std::optional<std::string>(value);
  setenv(kVariable, "", 1);
  const at::CUDAHooksInterface& real = at::detail::getCUDAHooks();
  const int found = real.getNumGPUs();
  saved ? setenv(kVariable, saved->c_str(), 1) : unsetenv(kVariable);
  // NOLINTEND(concurrency-mt-unsafe)
  for (int index = 0; index < found; ++index) {
    if (real.hasPrimaryContext(static_cast<c10::DeviceIndex>(index))) return false;
  }
  return true;
}

void register_hooks() {
  if (simulates_cuda()) return replace_cuda_hooks();
  at::RegisterPrivateUse1HooksInterface(new SimHooks);
#if !FERRY_TORCH_AT_LEAST(7)
  const at::_GeneratorRegister generators([](c10::DeviceIndex index) {
    return new_generator({simulated_type(), index});
  });
#endif
}

}  // namespace ferry::sim
