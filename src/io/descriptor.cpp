#include "io/descriptor.h"

#include <fcntl.h>
#include <unistd.h>

#include "base/fail.h"

namespace ferry::detail {

Descriptor::~Descriptor() {
  if (number_ >= 0) ::close(number_);
}

Descriptor open_at(int folder, const char* path, int flags, mode_t mode) {
  return Descriptor(uninterrupted([&] { return ::openat(folder, path, flags | O_CLOEXEC, mode); }));
}

void write_all(const Descriptor& to, std::span<const std::byte> bytes, std::string_view action,
               std::string_view file) {
  while (!bytes.empty()) {
    const ssize_t count = uninterrupted([&] { return ::write(to.get(), bytes.data(), bytes.size()); });
    if (count <= 0) fail_system(count < 0 ? errno : ENOSPC, action, file);
    bytes = bytes.subspan(static_cast<std::size_t>(count));
  }
}

}  // namespace ferry::detail
