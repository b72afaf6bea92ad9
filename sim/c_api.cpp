// Python calls these functions through ctypes, so the backend needs none of Python's headers. None may throw:
// the caller checks device indices first, and the functions that can fail return a Failure.
#include "backend.h"
#include "tensorferry/sim.h"

namespace ferry::sim {
namespace {

/// Python reads this structure, whose strings are valid until the thread's next failure.
struct Failure {
  enum Kind : int { other, argument, out_of_memory } kind;
  const char* cause;
  const char* remedy;
};

/// Runs `work`, and returns null if it succeeds.
template <typename Work>
const Failure* failure_of(const Work& work) noexcept {
  thread_local std::string cause;
  thread_local std::string remedy;
  thread_local Failure failure{};
  Failure::Kind kind = Failure::other;
  try {
    work();
    return nullptr;
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::argument) kind = Failure::argument;
    cause = error.cause();
    remedy = error.remedy();
  } catch (const c10::Error& error) {
    if (dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr) kind = Failure::out_of_memory;
    cause = error.what_without_backtrace();
    remedy.clear();
  } catch (const std::exception& error) {
    cause = error.what();
    remedy.clear();
  }
  return &(failure = {kind, cause.c_str(), remedy.c_str()});
}

}  // namespace

extern "C" {

/// A negative `memory` means no limit.
const void* ferry_sim_enable(int devices, std::int64_t memory, const char* type) {
  return failure_of([&] {
    enable({devices, memory < 0 ? std::nullopt : std::optional<std::uint64_t>(memory), type});
  });
}

const void* ferry_sim_use_devices() { return failure_of(use_devices); }

const void* ferry_sim_resize_storage(c10::StorageImpl* storage, std::size_t size) {
  return failure_of(
      [&] { resize_storage(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(storage), size); });
}

const void* ferry_sim_route_new_operators(bool has_device_code) {
  return failure_of([&] { route_new_operators(has_device_code); });
}

void ferry_sim_limit_devices(int visible, bool fold) { limit_devices(visible, fold); }
void ferry_sim_identify_device(int device, const char* identity) { identify_device(device, identity); }
void ferry_sim_set_pinned(const void* pointer, std::size_t size) { set_pinned(pointer, size); }
bool ferry_sim_is_in_bad_fork() { return is_in_bad_fork(); }
int ferry_sim_current_device() { return current_device().index(); }
void ferry_sim_set_device(int device) { set_current_device(device); }

void ferry_sim_lend_default_generators(bool lend) { lend_default_generators(lend); }

void ferry_sim_memory_stats(int device, MemoryStats* stats) { *stats = memory_stats(device); }
void ferry_sim_reset_peak_memory_stats(int device) { reset_peak_memory_stats(device); }
void ferry_sim_reset_accumulated_memory_stats(int device) { reset_accumulated_memory_stats(device); }
void ferry_sim_set_memory_fraction(int device, double fraction) { set_memory_fraction(device, fraction); }
void ferry_sim_report_peak_to(int device, std::uint64_t* peak) { report_peak_to(device, peak); }
}

}  // namespace ferry::sim
