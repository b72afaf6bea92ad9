// Implements what PyTorch's runtime needs from a device: the current device, streams, events and generators.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/GeneratorForPrivateuseone.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/version.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>

#include "backend.h"

namespace ferry::sim {
namespace {

std::atomic<int> count = 0;
thread_local c10::DeviceIndex current = 0;

/// Every operation is synchronous, so there is one stream, and an event is only a timestamp.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  using Clock = std::chrono::steady_clock;

  c10::DeviceType type() const override { return kSim; }
  c10::DeviceIndex deviceCount() const noexcept override { return static_cast<c10::DeviceIndex>(count); }
  c10::Device getDevice() const override { return current_device(); }
  void setDevice(c10::Device device) const override { current = existing(device).index(); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index() && device.index() < count) current = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device old = current_device();
    setDevice(device);
    return old;
  }

  c10::Stream getStream(c10::Device device) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, device.has_index() ? device : current_device());
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override { return getStream(device); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*high*/) const override {
    return getStream(device);
  }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  bool queryStream(const c10::Stream& /*stream*/) const override { return true; }
  void synchronizeStream(const c10::Stream& /*stream*/) const override {}
  void synchronizeDevice(c10::DeviceIndex /*device*/) const override {}

  void record(void** event, const c10::Stream& /*stream*/, c10::DeviceIndex /*device*/,
              c10::EventFlag /*flag*/) const override {
    if (*event == nullptr) *event = new Clock::time_point;
    *static_cast<Clock::time_point*>(*event) = Clock::now();
  }
  void destroyEvent(void* event, c10::DeviceIndex /*device*/) const noexcept override {
    delete static_cast<Clock::time_point*>(event);
  }
  void block(void* /*event*/, const c10::Stream& /*stream*/) const override {}
  bool queryEvent(void* /*event*/) const override { return true; }
  void synchronizeEvent(void* /*event*/) const override {}
  double elapsedTime(void* from, void* to, c10::DeviceIndex /*device*/) const override {
    return std::chrono::duration<double, std::milli>(*static_cast<Clock::time_point*>(to) -
                                                     *static_cast<Clock::time_point*>(from))
        .count();
  }
};

struct SimGenerator final : c10::GeneratorImpl {
  SimGenerator(c10::Device device, at::Generator on_host)
      : GeneratorImpl(device, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)), host(std::move(on_host)) {}

  void set_current_seed(std::uint64_t seed) override { host.set_current_seed(seed); }
  std::uint64_t current_seed() const override { return host.current_seed(); }
  std::uint64_t seed() override { return host.seed(); }
  void set_offset(std::uint64_t offset) override { host.set_offset(offset); }
  std::uint64_t get_offset() const override { return host.get_offset(); }
  void set_state(const c10::TensorImpl& state) override { host.unsafeGetGeneratorImpl()->set_state(state); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return host.unsafeGetGeneratorImpl()->get_state();
  }
  GeneratorImpl* clone_impl() const override { return new SimGenerator(device(), host.clone()); }

  at::Generator host;
};

struct Hooks final : at::PrivateUse1HooksInterface {
  // These two are virtual only in later versions of PyTorch.
  bool isBuilt() const { return true; }      // NOLINT(modernize-use-override)
  bool isAvailable() const { return true; }  // NOLINT(modernize-use-override)

  bool hasPrimaryContext(c10::DeviceIndex /*device*/) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return static_cast<c10::DeviceIndex>(count); }
  c10::DeviceIndex getCurrentDevice() const override { return current; }
  void setCurrentDevice(c10::DeviceIndex device) const override { set_current_device(device); }
  c10::DeviceIndex exchangeDevice(c10::DeviceIndex device) const override {
    return Guard().exchangeDevice({kSim, device}).index();
  }
  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex device) const override {
    return exchangeDevice(device);
  }
  bool isPinnedPtr(const void* pointer) const override { return is_pinned(pointer); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }

  /// The default generator shares the CPU's state, so that a seeded run gives the same results as on the CPU.
  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override {
    return defaults.at(static_cast<std::size_t>(existing({kSim, device}).index()));
  }
  at::Generator getNewGenerator(c10::DeviceIndex device) const override {
    return at::make_generator<SimGenerator>(existing({kSim, device}), at::detail::createCPUGenerator());
  }

  void resizePrivateUse1Bytes(const c10::Storage& storage, std::size_t size) const override {
    TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
    const c10::DeviceGuard guard(storage.device());
    c10::DataPtr data = device_allocator()->allocate(size);
    if (const std::size_t kept = std::min(size, storage.nbytes()); kept > 0)
      std::memcpy(data.get(), storage.data(), kept);
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(size);
  }

  std::vector<at::Generator> defaults;
};

}  // namespace

void register_devices(int devices) {
  count = devices;
  // PyTorch keeps these pointers until the process ends.
  auto* const hooks = new Hooks;
  for (int index = 0; index < devices; ++index) {
    const c10::Device device(kSim, static_cast<c10::DeviceIndex>(index));
    hooks->defaults.push_back(at::make_generator<SimGenerator>(device, at::detail::getDefaultCPUGenerator()));
  }
  at::RegisterPrivateUse1HooksInterface(hooks);
#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 7
  const at::_GeneratorRegister generators(
      [hooks](c10::DeviceIndex index) { return hooks->getNewGenerator(index); });
#endif
  const c10::impl::DeviceGuardImplRegistrar registrar(kSim, new Guard);
  c10::SetAllocator(kSim, device_allocator());
  c10::register_privateuse1_backend("sim");
}

int device_count() { return count; }

c10::Device current_device() { return {kSim, current}; }

void set_current_device(int index) {
  current = existing({kSim, static_cast<c10::DeviceIndex>(index)}).index();
}

c10::Device existing(c10::Device device) {
  TORCH_CHECK(device.index() < count, "sim error: invalid device ordinal. There is no ", device,
              ": this process enabled ", count.load(), count == 1 ? " device." : " devices.");
  return device.has_index() ? device : current_device();
}

at::Generator host_generator(const at::Generator& generator) {
  TORCH_CHECK(generator.device().type() == kSim, "Expected a 'sim' device type for generator but found '",
              generator.device().type(), "'");
  return generator.get<SimGenerator>()->host;
}

}  // namespace ferry::sim
