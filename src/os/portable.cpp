// The steps of posix.h that linux.cpp and macos.cpp do in their own ways, for any other POSIX system.
//
// POSIX has no access control lists, and not every system can preallocate. docs/safety.md lists what differs
// for a user.
#include <unistd.h>

#include <charconv>

#include "os/posix.h"

namespace ferry::detail::os {

std::string_view implementation() { return "portable"; }

bool flush_to_disk(const File& file) {
  return retry_interrupted([&] { return ::fsync(file.handle()); }) == 0 || errno == EINVAL;
}

std::string read_acl(const std::filesystem::path& /*path*/) { return {}; }
void write_acl(const File& /*file*/, const std::string& /*acl*/) {}

bool takes_any_order(const File& /*file*/) { return false; }

// posix_fallocate is optional, and some C libraries imitate it by writing to every block.
bool preallocate(const File& /*file*/, std::uint64_t /*size*/) {
  errno = ENOTSUP;
  return false;
}

std::filesystem::path own_program() { return {}; }

std::size_t terminal_columns(Stream /*stream*/) {
  const std::string_view value = environment("COLUMNS");
  std::size_t columns = 0;
  std::from_chars(value.data(), value.data() + value.size(), columns);
  return columns;
}

ArmFeatures arm_features() { return {}; }

}  // namespace ferry::detail::os
