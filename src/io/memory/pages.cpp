#include "io/memory/pages.h"

#include <algorithm>
#include <cstdint>
#include <limits>
#include <new>

namespace ferry::detail {
namespace {

/// Adds room to align the start for huge pages. That room is never touched, so it costs only addresses.
std::size_t mapping_size(std::size_t size) {
  if (size > std::numeric_limits<std::size_t>::max() / 2) throw std::bad_alloc();
  return size >= kHugePage ? size + kHugePage : std::max<std::size_t>(size, 1);
}

}  // namespace

Pages::Pages(std::size_t size) : mapping_(mapping_size(size)) {
  const bool huge = size >= kHugePage;
  const auto address = reinterpret_cast<std::uintptr_t>(mapping_.bytes().data());
  bytes_ = mapping_.bytes().subspan(huge ? round_up(address, kHugePage) - address : 0, size);
  if (huge) advise(0, size, os::Advice::huge_pages);
}

void Pages::disown() noexcept {
  const std::span<std::byte> whole = mapping_.release();
  const auto start = static_cast<std::size_t>(bytes_.data() - whole.data());
  os::unmap(whole.first(start));
  os::unmap(whole.subspan(std::min(whole.size(), start + bytes_.size())));
}

void Pages::advise(std::size_t offset, std::size_t size, os::Advice advice) const noexcept {
  os::advise(bytes_.subspan(offset, std::min(size, bytes_.size() - offset)), advice);
}

}  // namespace ferry::detail
