// Anonymous memory straight from the kernel.
#pragma once

#include <cstddef>
#include <span>

#include "io/buffer.h"
#include "os/os.h"

namespace ferry::detail {

inline constexpr std::size_t kHugePage = 2 * kMiB;

/// Owns zeroed, page-aligned memory. If it is at least as large as a huge page, it is aligned for huge pages
/// and asks the system for them.
class Pages {
 public:
  /// Throws std::bad_alloc.
  explicit Pages(std::size_t size);

  [[nodiscard]] std::byte* data() const { return bytes_.data(); }
  [[nodiscard]] std::size_t size() const { return bytes_.size(); }

  /// Gives advice on a range, which is cut off at the end of the pages.
  void advise(std::size_t offset, std::size_t size, os::Advice advice) const noexcept;

  /// Unmaps the room around the pages, and leaves it to the caller to unmap the pages themselves. Their size
  /// must be a multiple of the system's page size.
  void disown() noexcept;

 private:
  os::MappedMemory mapping_;
  std::span<std::byte> bytes_;
};

}  // namespace ferry::detail
