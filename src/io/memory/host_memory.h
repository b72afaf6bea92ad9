// Memory for the storages of one load: quick to fill, and given back piece by piece.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace ferry::detail {

/// Allocations that are made together and die separately, on any thread and even after the arena.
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

  /// One for each size, aligned to 64 bytes. They all differ, even for sizes of zero.
  [[nodiscard]] std::span<std::byte* const> pointers() const { return pointers_; }

  /// Backs a range that is about to be filled with whichever size of page is faster now. Optional, and safe
  /// from several threads. Ignores memory that is not the arena's.
  void prepare(std::span<std::byte> range) const;

  /// Hands over an allocation, at most once. It lives until the result is passed to release().
  [[nodiscard]] void* take(std::size_t index);
  static void release(void* taken) noexcept;

 private:
  class Region;

  Region* region_;  ///< Deletes itself once the arena and all allocations have gone.
  std::vector<std::byte*> pointers_;
  std::vector<bool> taken_;
};

}  // namespace ferry::detail
