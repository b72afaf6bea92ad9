// Allocates "pinned" memory. It is ordinary memory, whose ranges are recorded so that is_pinned() knows them.
#include <c10/core/impl/alloc_cpu.h>
#include <pthread.h>

#include <map>
#include <mutex>

#include "backend.h"

// Clang 14 cannot compile the header that declares this.
namespace at {
struct HostAllocator;
// NOLINTNEXTLINE(readability-identifier-naming)
TORCH_API void setHostAllocator(DeviceType, HostAllocator*, std::uint8_t);
}  // namespace at

namespace ferry::sim {
namespace {

class PinnedAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(std::size_t size) override {
    void* const data = c10::alloc_cpu(size);
    record(data, size);
    return {data, data, release, c10::DeviceType::CPU};
  }

  void copy_data(void* to, const void* from, std::size_t size) const override {
    default_copy_data(to, from, size);
  }

  void record(const void* data, std::size_t size) {
    const std::scoped_lock lock(mutex_);
    if (size > 0) sizes_[address(data)] = size;
    if (size == 0) sizes_.erase(address(data));
  }

  bool holds(const void* pointer) {
    const std::scoped_lock lock(mutex_);
    auto block = sizes_.upper_bound(address(pointer));
    return block != sizes_.begin() && (--block, address(pointer) - block->first < block->second);
  }

  /// The instance is never destroyed, since tensors can be freed late in a process's exit.
  static PinnedAllocator& instance() {
    static auto* const allocator = new PinnedAllocator;
    return *allocator;
  }

 private:
  /// A data loader forks its workers while another one's thread may be pinning a batch.
  PinnedAllocator() {
    const auto unlock = [] { instance().mutex_.unlock(); };
    pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
  }

  static std::uintptr_t address(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

  static void release(void* data) {
    instance().record(data, 0);
    c10::free_cpu(data);
  }

  std::mutex mutex_;
  std::map<std::uintptr_t, std::size_t> sizes_;
};

}  // namespace

void remove_real_pinned_allocator() {
#if FERRY_TORCH_AT_LEAST(8)
  // PyTorch then asks the hooks, as it does for a backend that has never had such an allocator.
  at::setHostAllocator(c10::DeviceType::CUDA, nullptr, UINT8_MAX);
#endif
}

c10::Allocator* pinned_allocator() { return &PinnedAllocator::instance(); }

void set_pinned(const void* pointer, std::size_t size) { PinnedAllocator::instance().record(pointer, size); }

bool is_pinned(const void* pointer) { return PinnedAllocator::instance().holds(pointer); }

}  // namespace ferry::sim
