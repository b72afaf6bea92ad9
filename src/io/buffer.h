// Working memory that is neither cleared nor copied when it grows.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

namespace ferry::detail {

inline constexpr std::size_t kKiB = 1024;
inline constexpr std::size_t kMiB = 1024 * kKiB;

constexpr std::size_t round_up(std::size_t size, std::size_t unit) { return (size + unit - 1) / unit * unit; }

class Buffer {
 public:
  /// Returns `size` bytes of unspecified content, which stay valid until the next call.
  [[nodiscard]] std::span<std::byte> get(std::size_t size) {
    if (size > capacity_) {
      bytes_.reset();
      capacity_ = 0;
      bytes_.reset(new std::byte[size]);
      capacity_ = size;
    }
    return {bytes_.get(), size};
  }

  /// Does the same at a multiple of `alignment`.
  [[nodiscard]] std::span<std::byte> get_aligned(std::size_t size, std::size_t alignment) {
    const std::span<std::byte> room = get(size + alignment);
    return room.subspan(alignment - reinterpret_cast<std::uintptr_t>(room.data()) % alignment, size);
  }

 private:
  std::unique_ptr<std::byte[]> bytes_;  // NOLINT(*-avoid-c-arrays): a vector would clear it.
  std::size_t capacity_ = 0;
};

}  // namespace ferry::detail
