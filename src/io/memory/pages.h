// Anonymous memory straight from the kernel.
#pragma once

#include <cstddef>
#include <span>

#include "io/buffer.h"

namespace ferry::detail {

inline constexpr std::size_t kHugePage = 2 * kMiB;

/// Page-aligned zeros. From one huge page up, they are aligned for huge pages and ask for them.
class Pages {
 public:
  /// Throws std::bad_alloc.
  explicit Pages(std::size_t size);
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;
  ~Pages();

  [[nodiscard]] std::byte* data() const { return bytes_.data(); }
  [[nodiscard]] std::size_t size() const { return bytes_.size(); }

  /// madvise on the part of a range that exists. False if the kernel refused.
  bool advise(std::size_t offset, std::size_t size, int advice) const noexcept;

 private:
  std::span<std::byte> mapping_;
  std::span<std::byte> bytes_;
};

}  // namespace ferry::detail
