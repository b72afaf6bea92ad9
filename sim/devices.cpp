// Keeps the set of devices and the current one, and gives PyTorch its guard for devices, streams and events.
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <pthread.h>

#include <atomic>

#include "backend.h"
#include "streams.h"

namespace ferry::sim {
namespace {

c10::DeviceType device_type = c10::DeviceType::PrivateUse1;
std::atomic<int> enabled_count = 0;
std::atomic<int> visible_count = 0;
std::atomic<bool> folds_indices = false;
std::atomic<bool> devices_are_used = false;
bool forked_after_use = false;
thread_local c10::DeviceIndex current = 0;

[[noreturn]] void fail_missing_device(c10::Device device) {
  const int count = visible_count;
  TORCH_CHECK(simulates_cuda(), "sim error: invalid device ordinal. There is no ", device,
              ": this process enabled ", count, count == 1 ? " device." : " devices.");
  const std::string message =
      c10::str("CUDA error: invalid device ordinal\nThere is no ", device, ": this process has ", count,
               " simulated GPU", count == 1 ? "." : "s.");
#if FERRY_TORCH_AT_LEAST(8)
  constexpr int kInvalidDevice = 101;  // This is cudaErrorInvalidDevice.
  throw c10::AcceleratorError({__func__, __FILE__, __LINE__}, kInvalidDevice, message);
#else
  TORCH_CHECK(false, message);
#endif
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return device_type; }
  c10::DeviceIndex deviceCount() const noexcept override {
    return static_cast<c10::DeviceIndex>(enabled_count);
  }
  c10::Device getDevice() const override { return current_device(); }
  void setDevice(c10::Device device) const override {
    // Autograd sets up a thread for every enabled device, and that thread cannot take an exception.
    if (device.index() >= visible_count && device.index() < enabled_count && !folds_indices) return;
    current = existing(device).index();
  }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index() && device.index() < visible_count) current = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device old = current_device();
    current = existing(device).index();
    return old;
  }

  c10::Stream getStream(c10::Device device) const override { return current_stream(existing(device)); }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, existing(device));
  }
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    return new_stream(existing(device));
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*high*/) const override {
    return new_stream(existing(device));
  }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return exchange_stream(stream); }
  void synchronizeStream(const c10::Stream& stream) const override { synchronize(stream); }
  void synchronizeDevice(c10::DeviceIndex device) const override {
    synchronize(existing({device_type, device}));
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*device*/,
              c10::EventFlag /*flag*/) const override {
    if (*event == nullptr) *event = new Event;
    *static_cast<Event*>(*event) = record_event(stream);
  }
  void destroyEvent(void* event, c10::DeviceIndex /*device*/) const noexcept override {
    delete static_cast<Event*>(event);
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event != nullptr) wait_event(stream, *static_cast<Event*>(event));
  }
  void synchronizeEvent(void* event) const override {
    if (event != nullptr) synchronize(*static_cast<Event*>(event));
  }
  double elapsedTime(void* from, void* to, c10::DeviceIndex /*device*/) const override {
    const auto elapsed = static_cast<Event*>(to)->time - static_cast<Event*>(from)->time;
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }

  // A query always finds the work done, and a program that has seen this may use the results.
  bool queryStream(const c10::Stream& stream) const override { return synchronize(stream), true; }
  bool queryEvent(void* event) const override { return synchronizeEvent(event), true; }

  // These are virtual only in later versions of PyTorch.
  // NOLINTBEGIN(modernize-use-override)
  void waitStream(const c10::Stream& waiter, const c10::Stream& source) const {
    wait_event(waiter, record_event(source));
  }
  void* getStreamNativeHandle(const c10::Stream stream) const {
    return reinterpret_cast<void*>(stream.id());  // NOLINT(performance-no-int-to-ptr)
  }
#if __has_include(<c10/core/DeviceCapability.h>)
  c10::DeviceCapability getDeviceCapability(c10::Device /*device*/) const { return {}; }
#endif
  // NOLINTEND(modernize-use-override)
};

}  // namespace

void register_devices(c10::DeviceType type, int devices) {
  device_type = type;
  enabled_count = visible_count = devices;
  make_default_generators();
  register_hooks();
  // PyTorch keeps these pointers until the process ends.
  const c10::impl::DeviceGuardImplRegistrar registrar(type, new Guard);
  c10::SetAllocator(type, device_allocator(), UINT8_MAX);
  if (simulates_cuda()) {
    remove_real_pinned_allocator();
    pthread_atfork(nullptr, nullptr, [] { forked_after_use = devices_are_used; });
  } else {
    c10::register_privateuse1_backend("sim");
  }
}

c10::DeviceType simulated_type() { return device_type; }

c10::DispatchKey simulated_key(c10::DispatchKey functionality) {
  return c10::toRuntimePerBackendFunctionalityKey(functionality, simulates_cuda()
                                                                     ? c10::BackendComponent::CUDABit
                                                                     : c10::BackendComponent::PrivateUse1Bit);
}

int device_count() { return enabled_count; }

int visible_device_count() { return visible_count; }

void limit_devices(int visible, bool fold) {
  visible_count = visible;
  folds_indices = fold && visible > 0;
}

c10::Device current_device() { return {device_type, current}; }

void set_current_device(int index) {
  current = existing({device_type, static_cast<c10::DeviceIndex>(index)}).index();
}

c10::Device existing(c10::Device device) {
  if (!device.has_index()) device = current_device();
  if (device.index() < visible_count) return device;
  if (!folds_indices) fail_missing_device(device);
  return {device_type, static_cast<c10::DeviceIndex>(device.index() % visible_count)};
}

void use_devices() {
  TORCH_CHECK(!forked_after_use,
              "Cannot re-initialize CUDA in forked subprocess. A real GPU fails in the same way. Start the "
              "process with the 'spawn' method, or keep its tensors on the CPU.");
  if (!devices_are_used.load(std::memory_order_relaxed)) devices_are_used = true;
}

bool is_in_bad_fork() { return forked_after_use; }

void cannot_simulate(std::string_view what) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, what, " cannot be simulated: it needs a real GPU.\n  ",
                              "Turn that part of the program off, or run it on a real GPU.");
}

}  // namespace ferry::sim
