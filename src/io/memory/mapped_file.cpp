#include "io/memory/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <cerrno>

#include "base/fail.h"
#include "io/descriptor.h"

namespace ferry::detail {

MappedFile::MappedFile(const Source& source, bool shared) {
  Descriptor writable;
  if (shared) {
    writable = open_at(AT_FDCWD, text("/proc/self/fd/{}", source.descriptor()).c_str(), O_RDWR);
    if (!writable) fail_system(errno, "write to", source.name());
  }
  void* const start = mmap(nullptr, source.size(), PROT_READ | PROT_WRITE,
                           (shared ? MAP_SHARED : MAP_PRIVATE) | MAP_NORESERVE,
                           shared ? writable.get() : source.descriptor(), 0);
  if (start == MAP_FAILED) fail_system(errno, "map", source.name());
  bytes_ = {static_cast<std::byte*>(start), source.size()};
}

MappedFile::~MappedFile() { munmap(bytes_.data(), bytes_.size()); }

}  // namespace ferry::detail
