// Allocates device memory, with usage counters and a limit.
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/alloc_cpu.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <iomanip>
#include <limits>
#include <sstream>

#include "backend.h"
#include "tensorferry/sim.h"

// From PyTorch 2.9 on, torch.accelerator asks the allocator for its statistics.
#if FERRY_TORCH_AT_LEAST(9)
#include <c10/core/CachingDeviceAllocator.h>
#endif

namespace ferry::sim {
namespace {

constexpr std::uint64_t kUnlimited = std::numeric_limits<std::int64_t>::max();

template <typename Atomic>
void raise_to(Atomic&& peak, std::uint64_t value) {
  for (std::uint64_t seen = peak; seen < value && !peak.compare_exchange_weak(seen, value);) {
  }
}

struct Counter {
  std::atomic<std::uint64_t> current = 0;
  std::atomic<std::uint64_t> peak = 0;
  std::atomic<std::uint64_t> allocated = 0;
  std::atomic<std::uint64_t> freed = 0;

  /// Adds `amount` and returns true, unless that would exceed `most`.
  bool add(std::uint64_t amount, std::uint64_t most = kUnlimited) {
    std::uint64_t before = current;
    do {
      if (amount > 0 && (amount > most || before > most - amount)) return false;
    } while (!current.compare_exchange_weak(before, before + amount));
    raise_to(peak, before + amount);
    allocated += amount;
    return true;
  }

  void remove(std::uint64_t amount) {
    current -= amount;
    freed += amount;
  }

  MemoryStats::Counter read() const { return {current, peak, allocated, freed}; }
};

struct Account {
  Counter bytes;
  Counter blocks;
  std::atomic<std::uint64_t> failures = 0;
  std::atomic<double> fraction = 1;
  std::atomic<std::uint64_t*> shared_peak = nullptr;
};

std::array<Account, kMaxDevices> accounts;
std::atomic<std::uint64_t> limit = kUnlimited;

Account& account_of(int index) {
  TORCH_CHECK(index >= 0 && index < device_count(), "There is no device ", simulated_type(), ":", index, ".");
  return accounts.at(static_cast<std::size_t>(index));
}

/// A device with no limit of its own is as large as the host's memory.
std::uint64_t capacity() {
  static const auto host = static_cast<std::uint64_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  return limit == kUnlimited ? host : limit.load();
}

std::string mebibytes(std::uint64_t bytes) {
  std::ostringstream out;
  out << std::fixed << std::setprecision(2) << static_cast<double>(bytes) / (1U << 20U) << " MiB";
  return out.str();
}

/// Libraries that look for the largest batch size recognise this error by these words.
const char* out_of_memory() { return simulates_cuda() ? "CUDA out of memory. " : "sim out of memory. "; }

/// A block is host memory that counts against a device's usage for as long as it lives.
class Block {
 public:
  Block(c10::Device device, std::uint64_t size) : account_(account_of(device.index())), size_(counted(size)) {
    const double fraction = account_.fraction;
    const std::uint64_t allowed =
        fraction < 1 ? static_cast<std::uint64_t>(fraction * static_cast<double>(capacity())) : limit.load();
    if (!account_.bytes.add(size_, allowed)) {
      ++account_.failures;
      C10_THROW_ERROR(OutOfMemoryError,
                      c10::str(out_of_memory(), "Tried to allocate ", mebibytes(size), ". ", device,
                               " has a total capacity of ", mebibytes(capacity()), ", of which ",
                               mebibytes(account_.bytes.current), " is in use",
                               fraction < 1 ? " and " + mebibytes(allowed) + " is allowed." : "."));
    }
    account_.blocks.add(size_ > 0 ? 1 : 0);
    if (std::uint64_t* const peak = account_.shared_peak)
      raise_to(*reinterpret_cast<std::atomic<std::uint64_t>*>(peak), account_.bytes.current);
  }
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  ~Block() {
    account_.bytes.remove(size_);
    account_.blocks.remove(size_ > 0 ? 1 : 0);
    c10::free_cpu(own);
  }

  void* own = nullptr;
  c10::Storage adopted;

 private:
  /// CUDA's allocator rounds every request up to a multiple of 512 bytes.
  static std::uint64_t counted(std::uint64_t size) {
    return simulates_cuda() ? (size + 511) / 512 * 512 : size;
  }

  Account& account_;
  std::uint64_t size_;
};

c10::DataPtr pointer_to(void* data, std::unique_ptr<Block> block, c10::Device device) {
  return {data, block.release(), [](void* context) { delete static_cast<Block*>(context); }, device};
}

#if FERRY_TORCH_AT_LEAST(9)
struct AllocatorBase : c10::DeviceAllocator {
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t /*pool*/) override {}
  void recordStream(const c10::DataPtr& /*pointer*/, c10::Stream /*stream*/) override {}
  void resetAccumulatedStats(c10::DeviceIndex device) override { reset_accumulated_memory_stats(device); }
  void resetPeakStats(c10::DeviceIndex device) override { reset_peak_memory_stats(device); }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    const auto convert = [](const MemoryStats::Counter& counter) {
      return c10::CachingAllocator::Stat{
          static_cast<std::int64_t>(counter.current), static_cast<std::int64_t>(counter.peak),
          static_cast<std::int64_t>(counter.allocated), static_cast<std::int64_t>(counter.freed)};
    };
    const MemoryStats ours = memory_stats(device);
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0] = convert(ours.bytes);
    stats.reserved_bytes = stats.active_bytes = stats.requested_bytes = stats.allocated_bytes;
    stats.allocation[0] = convert(ours.blocks);
    stats.active = stats.segment = stats.allocation;
    stats.num_ooms = static_cast<std::int64_t>(ours.failures);
    return stats;
  }

  /// Returns the free and total bytes. It is virtual only in later versions of PyTorch.
  std::pair<std::size_t, std::size_t> getMemoryInfo(c10::DeviceIndex device) {  // NOLINT
    return {capacity() - std::min(capacity(), memory_allocated(device)), capacity()};
  }
};
#else
using AllocatorBase = c10::Allocator;
#endif

struct SimAllocator final : AllocatorBase {
  c10::DataPtr allocate(std::size_t size) override {
    use_devices();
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

}  // namespace

void set_memory_limit(std::optional<std::uint64_t> bytes) { limit = bytes.value_or(kUnlimited); }

void set_memory_fraction(int device, double fraction) { account_of(device).fraction = fraction; }

void report_peak_to(int device, std::uint64_t* peak) { account_of(device).shared_peak = peak; }

c10::Allocator* device_allocator() {
  static auto* const allocator = new SimAllocator;
  return allocator;
}

void resize_storage(const c10::Storage& storage, std::size_t size) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  const c10::DeviceGuard guard(storage.device());
  c10::DataPtr data = device_allocator()->allocate(size);
  if (const std::size_t kept = std::min(size, storage.nbytes()); kept > 0)
    std::memcpy(data.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(size);
}

void rethrow_for(c10::Device device, const c10::Error& error) {
  // PyTorch has no exception type for a failed CPU allocation, so only the message identifies it.
  const std::size_t cause = error.msg().find("DefaultCPUAllocator");
  if (cause == std::string::npos) throw;
  const std::string size = limit == kUnlimited ? "the host's memory" : mebibytes(limit);
  C10_THROW_ERROR(OutOfMemoryError, c10::str(out_of_memory(), device, " has a total capacity of ", size, ". ",
                                             error.msg().substr(cause)));
}

c10::DataPtr adopt(c10::Storage host, c10::Device device) {
  auto block = std::make_unique<Block>(device, host.nbytes());
  void* const data = host.mutable_data();
  block->adopted = std::move(host);
  return pointer_to(data, std::move(block), device);
}

MemoryStats memory_stats(int device) {
  const Account& account = account_of(device);
  return {account.bytes.read(), account.blocks.read(), account.failures, capacity()};
}

std::uint64_t memory_allocated(int device) { return account_of(device).bytes.current; }
std::uint64_t max_memory_allocated(int device) { return account_of(device).bytes.peak; }

void reset_peak_memory_stats(int device) {
  for (Counter* counter : {&account_of(device).bytes, &account_of(device).blocks})
    counter->peak = counter->current.load();
}

void reset_accumulated_memory_stats(int device) {
  for (Counter* counter : {&account_of(device).bytes, &account_of(device).blocks})
    counter->allocated = counter->freed = 0;
  account_of(device).failures = 0;
}

}  // namespace ferry::sim
