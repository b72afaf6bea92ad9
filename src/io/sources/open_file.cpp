#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/fail.h"
#include "io/source.h"
#include "io/sources/file_source.h"
#include "io/sources/spool.h"

namespace ferry::detail {

SourcePtr open_file(const std::filesystem::path& path) {
  const std::string name = escaped(path.native());
  Descriptor file = open_at(AT_FDCWD, path.c_str(), O_RDONLY | O_NOCTTY);
  struct stat status {};
  if (!file || ::fstat(file.get(), &status) != 0) fail_system(errno, "open", name);
  if (S_ISDIR(status.st_mode)) fail_system(EISDIR, "open", name);

  // Seeking also sizes a disk, and makes endless devices such as /dev/zero empty.
  const off_t size = S_ISREG(status.st_mode) ? status.st_size : ::lseek(file.get(), 0, SEEK_END);
  if (size >= 0) return file_source(name, std::move(file), static_cast<std::uint64_t>(size));

  return spool(name, [&](std::span<std::byte> out) {
    const ssize_t count = uninterrupted([&] { return ::read(file.get(), out.data(), out.size()); });
    if (count < 0) fail_system(errno, "read", name);
    return static_cast<std::size_t>(count);
  });
}

}  // namespace ferry::detail
