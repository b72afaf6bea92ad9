// Allocates device memory, with usage counters and a limit, and pinned host memory.
#include <c10/core/impl/alloc_cpu.h>
#include <torch/version.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <iomanip>
#include <limits>
#include <map>
#include <mutex>
#include <sstream>

#include "backend.h"
#include "tensorferry/sim.h"

// From PyTorch 2.9 on, torch.accelerator asks the allocator for its statistics.
#define FERRY_ALLOCATOR_HAS_STATS (TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 9)
#if FERRY_ALLOCATOR_HAS_STATS
#include <c10/core/CachingDeviceAllocator.h>
#endif

namespace ferry::sim {
namespace {

constexpr std::uint64_t kUnlimited = std::numeric_limits<std::int64_t>::max();

struct Account {
  std::atomic<std::uint64_t> used = 0;
  std::atomic<std::uint64_t> peak = 0;
};

std::array<Account, kMaxDevices> accounts;
std::atomic<std::uint64_t> limit = kUnlimited;

Account& account_of(int index) {
  TORCH_CHECK(index >= 0 && index < device_count(), "There is no device sim:", index, ".");
  return accounts.at(static_cast<std::size_t>(index));
}

std::string mebibytes(std::uint64_t bytes) {
  std::ostringstream out;
  out << std::fixed << std::setprecision(2) << static_cast<double>(bytes) / (1U << 20U) << " MiB";
  return out.str();
}

/// A block is host memory that counts against a device's usage for as long as it lives.
class Block {
 public:
  Block(c10::Device device, std::uint64_t size) : account_(account_of(device.index())), size_(size) {
    std::uint64_t used = account_.used;
    do {
      TORCH_CHECK_WITH(OutOfMemoryError, size == 0 || (size <= limit && used <= limit - size),
                       "sim out of memory. Tried to allocate ", mebibytes(size), ". ", device,
                       " has a total capacity of ", mebibytes(limit), ", of which ", mebibytes(used),
                       " is in use.");
    } while (!account_.used.compare_exchange_weak(used, used + size));
    for (std::uint64_t peak = account_.peak;
         peak < used + size && !account_.peak.compare_exchange_weak(peak, used + size);) {
    }
  }
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  ~Block() {
    account_.used -= size_;
    c10::free_cpu(own);
  }

  void* own = nullptr;
  c10::Storage adopted;

 private:
  Account& account_;
  std::uint64_t size_;
};

c10::DataPtr pointer_to(void* data, std::unique_ptr<Block> block, c10::Device device) {
  return {data, block.release(), [](void* context) { delete static_cast<Block*>(context); }, device};
}

#if FERRY_ALLOCATOR_HAS_STATS
struct AllocatorBase : c10::DeviceAllocator {
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t /*pool*/) override {}
  void recordStream(const c10::DataPtr& /*pointer*/, c10::Stream /*stream*/) override {}
  void resetAccumulatedStats(c10::DeviceIndex /*device*/) override {}
  void resetPeakStats(c10::DeviceIndex device) override { reset_peak_memory_stats(device); }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = static_cast<std::int64_t>(memory_allocated(device));
    stats.allocated_bytes[0].peak = static_cast<std::int64_t>(max_memory_allocated(device));
    stats.reserved_bytes = stats.active_bytes = stats.allocated_bytes;
    return stats;
  }

  /// Returns the free and total bytes. It is virtual only in later versions of PyTorch.
  std::pair<std::size_t, std::size_t> getMemoryInfo(c10::DeviceIndex device) {  // NOLINT
    const auto host = static_cast<std::uint64_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
    const std::uint64_t total = limit == kUnlimited ? host : limit.load();
    return {total - std::min(total, memory_allocated(device)), total};
  }
};
#else
using AllocatorBase = c10::Allocator;
#endif

struct SimAllocator final : AllocatorBase {
  c10::DataPtr allocate(std::size_t size) override {
    const c10::Device device = current_device();
    auto block = std::make_unique<Block>(device, size);
    try {
      block->own = c10::alloc_cpu(size);
    } catch (const c10::Error& error) {
      rethrow_for(device, error);
    }
    void* const data = block->own;
    return pointer_to(data, std::move(block), device);
  }

  void copy_data(void* to, const void* from, std::size_t size) const override {
    default_copy_data(to, from, size);
  }
};

/// Allocates ordinary memory, and records the ranges so that is_pinned() can recognise them.
class PinnedAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(std::size_t size) override {
    void* const data = c10::alloc_cpu(size);
    const std::scoped_lock lock(mutex_);
    if (data != nullptr) sizes_[address(data)] = size;
    return {data, data, release, c10::DeviceType::CPU};
  }

  void copy_data(void* to, const void* from, std::size_t size) const override {
    default_copy_data(to, from, size);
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
  static std::uintptr_t address(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

  static void release(void* data) {
    const std::scoped_lock lock(instance().mutex_);
    instance().sizes_.erase(address(data));
    c10::free_cpu(data);
  }

  std::mutex mutex_;
  std::map<std::uintptr_t, std::size_t> sizes_;
};

}  // namespace

void set_memory_limit(std::optional<std::uint64_t> bytes) { limit = bytes.value_or(kUnlimited); }

c10::Allocator* device_allocator() {
  static auto* const allocator = new SimAllocator;
  return allocator;
}

c10::Allocator* pinned_allocator() { return &PinnedAllocator::instance(); }

bool is_pinned(const void* pointer) { return PinnedAllocator::instance().holds(pointer); }

void rethrow_for(c10::Device device, const c10::Error& error) {
  // PyTorch has no exception type for a failed CPU allocation, so only the message identifies it.
  const std::size_t cause = error.msg().find("DefaultCPUAllocator");
  if (cause == std::string::npos) throw;
  const std::string capacity = limit == kUnlimited ? "the host's memory" : mebibytes(limit);
  C10_THROW_ERROR(OutOfMemoryError, c10::str("sim out of memory. ", device, " has a total capacity of ",
                                             capacity, ". ", error.msg().substr(cause)));
}

c10::DataPtr adopt(c10::Storage host, c10::Device device) {
  auto block = std::make_unique<Block>(device, host.nbytes());
  void* const data = host.mutable_data();
  block->adopted = std::move(host);
  return pointer_to(data, std::move(block), device);
}

std::uint64_t memory_allocated(int device) { return account_of(device).used; }
std::uint64_t max_memory_allocated(int device) { return account_of(device).peak; }
void reset_peak_memory_stats(int device) { account_of(device).peak = memory_allocated(device); }

}  // namespace ferry::sim
