#include "io/memory/pages.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <limits>
#include <new>

namespace ferry::detail {

Pages::Pages(std::size_t size) {
  if (size > std::numeric_limits<std::size_t>::max() / 2) throw std::bad_alloc();
  const bool huge = size >= kHugePage;
  // The slack for alignment is never touched, so it costs only addresses.
  const std::size_t length = huge ? size + kHugePage : std::max<std::size_t>(size, 1);
  void* start = ::mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  mapping_ = {static_cast<std::byte*>(start), length};
  const auto address = reinterpret_cast<std::uintptr_t>(start);
  bytes_ = mapping_.subspan(huge ? round_up(address, kHugePage) - address : 0, size);
  if (huge) advise(0, size, MADV_HUGEPAGE);
}

Pages::~Pages() { ::munmap(mapping_.data(), mapping_.size()); }

bool Pages::advise(std::size_t offset, std::size_t size, int advice) const noexcept {
  return ::madvise(bytes_.data() + offset, std::min(size, bytes_.size() - offset), advice) == 0;
}

}  // namespace ferry::detail
