// Memory for the storages of one load. It is quick to fill, and goes back to the system as storages are
// freed.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace ferry::detail {

/// Makes many allocations at once. Each is freed separately, on any thread, and may outlive the arena.
///
///     HostArena arena(sizes);
///     auto damage = read_blobs(blobs, arena.pointers(), {.prepare = [&](auto to) { arena.prepare(to); }});
///     make_tensor(arena.pointers()[i], /*context=*/arena.take(i), /*deleter=*/HostArena::release);
class HostArena {
 public:
  /// Throws std::bad_alloc.
  explicit HostArena(std::span<const std::uint64_t> sizes);
  HostArena(const HostArena&) = delete;
  HostArena& operator=(const HostArena&) = delete;
  /// Releases the allocations that were not taken.
  ~HostArena();

  /// Returns one pointer for each size, aligned to 64 bytes. They all differ, even for sizes of zero.
  [[nodiscard]] std::span<std::byte* const> pointers() const { return pointers_; }

  /// Prefaults a range that is about to be filled, with whichever page size is faster at the moment. Calling
  /// it is optional and thread-safe. It ignores memory that is not the arena's.
  void prepare(std::span<std::byte> range) const;

  /// Transfers ownership of an allocation, at most once. The allocation lives until the result is passed to
  /// release().
  [[nodiscard]] void* take(std::size_t index);
  static void release(void* taken) noexcept;

 private:
  class Region;

  Region* region_;  ///< It deletes itself once the arena and all allocations are gone.
  std::vector<std::byte*> pointers_;
  std::vector<bool> taken_;
};

}  // namespace ferry::detail
