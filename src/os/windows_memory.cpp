// Memory on Windows.
//
// Windows gives back the addresses of a mapping only as a whole. So unmap() frees the pages of a piece, and
// the call that frees the last piece also gives back the addresses.
#include <windows.h>

#include <new>

#include "os/win32.h"

namespace ferry::detail::os {
namespace {

MEMORY_BASIC_INFORMATION region_at(const void* address) {
  MEMORY_BASIC_INFORMATION region{};
  ::VirtualQuery(address, &region, sizeof region);
  return region;
}

}  // namespace

MappedMemory::MappedMemory(std::size_t size) {
  void* const start = ::VirtualAlloc(nullptr, size, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
  if (start == nullptr) throw std::bad_alloc();
  bytes_ = {static_cast<std::byte*>(start), size};
}

MappedMemory::MappedMemory(const File& file, std::size_t size, bool shared, std::string_view name) {
  const File writable =
      shared ? owning(::ReOpenFile(handle_of(file), GENERIC_READ | GENERIC_WRITE, kShareAll, 0)) : File();
  if (shared && !writable) fail_windows(::GetLastError(), "write to", name);
  const File mapping = owning(::CreateFileMappingW(handle_of(shared ? writable : file), nullptr,
                                                   shared ? PAGE_READWRITE : PAGE_WRITECOPY, 0, 0, nullptr));
  void* const start =
      mapping ? ::MapViewOfFile(handle_of(mapping), shared ? FILE_MAP_WRITE : FILE_MAP_COPY, 0, 0, size)
              : nullptr;
  if (start == nullptr) fail_windows(::GetLastError(), "map", name);
  bytes_ = {static_cast<std::byte*>(start), size};
}

MappedMemory::~MappedMemory() {
  if (bytes_.empty()) return;
  region_at(bytes_.data()).Type == MEM_PRIVATE ? ::VirtualFree(bytes_.data(), 0, MEM_RELEASE)
                                               : ::UnmapViewOfFile(bytes_.data());
}

void unmap(std::span<std::byte> range) noexcept {
  if (range.empty()) return;
  // Without the lock, two threads could both find that they had freed the last piece.
  static SRWLOCK lock = SRWLOCK_INIT;
  ::AcquireSRWLockExclusive(&lock);
  ::VirtualFree(range.data(), range.size(), MEM_DECOMMIT);
  void* const base = region_at(range.data()).AllocationBase;
  const MEMORY_BASIC_INFORMATION first = region_at(base);
  if (first.State == MEM_RESERVE &&
      region_at(static_cast<std::byte*>(base) + first.RegionSize).AllocationBase != base)
    ::VirtualFree(base, 0, MEM_RELEASE);
  ::ReleaseSRWLockExclusive(&lock);
}

void advise(std::span<std::byte> range, Advice advice) noexcept {
  if (advice != Advice::discard && advice != Advice::reclaimable) return;
  ::VirtualAlloc(range.data(), range.size(), MEM_RESET, PAGE_READWRITE);
  // Unlocking pages that were never locked takes them out of the working set.
  if (advice == Advice::discard) ::VirtualUnlock(range.data(), range.size());
}

}  // namespace ferry::detail::os
