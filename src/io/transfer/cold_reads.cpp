#include "io/transfer/cold_reads.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "tensorferry/error.h"

namespace ferry::detail {
namespace {

constexpr std::uint64_t kSmallestColdRead = 64 * kMiB;
constexpr std::uint64_t kCacheSamples = 16;

/// A disk that gives this many bytes a second makes a second load about as quick as the page cache would.
constexpr double kFastDisk = 1.5e9;
constexpr int kReadsPerVerdict = 24;

}  // namespace

bool ColdReads::are_needed(std::span<const Run> runs) {
  std::uint64_t total = 0;
  for (const Run& run : runs) total += run.size;
  if (total < kSmallestColdRead) return false;
  const std::uint64_t step = total / kCacheSamples;
  std::uint64_t uncached = 0;
  std::uint64_t next = step / 2;
  for (const Run& run : runs) {
    for (; next < run.size; next += step) {
      const std::shared_ptr<const os::File> file = run.source->file();
      uncached += file && os::is_uncached(*file, run.offset + next) ? 1U : 0U;
    }
    next -= run.size;
  }
  return uncached > kCacheSamples / 2;
}

std::shared_ptr<const os::File> ColdReads::direct_file(const Source& source) {
  const std::scoped_lock lock(mutex_);
  if (source_ != &source) {
    const std::shared_ptr<const os::File> file = source.file();
    direct_ = std::make_shared<const os::File>(file ? os::reopen_direct(*file) : os::File());
    source_ = &source;
  }
  return direct_;
}

/// A disk takes a request into huge pages in one piece, which is twice as fast.
std::byte* ColdReads::own_buffer() {
  const std::scoped_lock lock(mutex_);
  return buffers_.try_emplace(std::this_thread::get_id(), kRequest + os::kBlockAlignment)
      .first->second.data();
}

std::span<const std::byte> ColdReads::fetch(const Source& source, std::uint64_t offset, std::size_t size) {
  if (!bypasses_ || size < kRequest / 8) return {};
  const std::shared_ptr<const os::File> file = direct_file(source);
  if (!*file) return {};
  const std::size_t skipped = offset % os::kBlockAlignment;
  const std::span block(own_buffer(), round_up(skipped + size, os::kBlockAlignment));
  const auto start = std::chrono::steady_clock::now();
  const int at_start = ++in_flight_;
  std::size_t count = 0;
  try {
    count = os::read(*file, offset - skipped, block, source.name());
  } catch (const Error&) {
    bypasses_ = false;  // Some file systems accept direct I/O and then refuse the reads.
  }
  // The reads in flight share the disk. Counting the fewer of them keeps a slow disk from looking fast.
  const int sharing = std::min(at_start, in_flight_--);
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  record(static_cast<double>(count) * sharing / taken.count());
  return count >= skipped + size ? block.subspan(skipped, size) : std::span<std::byte>();
}

/// The best sample counts, because the others may include a wait for a core.
void ColdReads::record(double bytes_per_second) {
  const std::scoped_lock lock(mutex_);
  best_speed_ = std::max(best_speed_, bytes_per_second);
  if (++samples_ % kReadsPerVerdict == 0 && std::exchange(best_speed_, 0) < kFastDisk) bypasses_ = false;
}

}  // namespace ferry::detail
