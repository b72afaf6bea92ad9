// The steps of posix.h that macOS does differently from other systems. The rest are in posix_fallbacks.cpp.
//
// On macOS, fsync only hands the data to the drive, which may keep it in its cache and write it in any order.
// A durable write therefore uses F_FULLFSYNC, which also empties that cache.
#include <fcntl.h>
#include <mach-o/dyld.h>
#include <sys/acl.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <unistd.h>

#include <array>
#include <memory>

#include "os/posix.h"

namespace ferry::detail::os {
namespace {

using Acl = std::unique_ptr<std::remove_pointer_t<acl_t>, int (*)(void*)>;

}  // namespace

std::string_view implementation() { return "macos"; }

// Network shares and some other file systems know only fsync.
bool flush_to_disk(const File& file) {
  if (retry_interrupted([&] { return ::fcntl(file.handle(), F_FULLFSYNC); }) == 0) return true;
  if (errno != ENOTSUP && errno != ENOTTY && errno != EINVAL && errno != EBADF && errno != ENODEV)
    return false;
  return retry_interrupted([&] { return ::fsync(file.handle()); }) == 0 || errno == EINVAL ||
         errno == ENOTSUP;
}

std::string read_acl(const std::filesystem::path& path) {
  const Acl acl(::acl_get_file(path.c_str(), ACL_TYPE_EXTENDED), ::acl_free);
  const ssize_t size = acl ? ::acl_size(acl.get()) : 0;
  if (size <= 0) return {};
  std::string encoded(static_cast<std::size_t>(size), '\0');
  return ::acl_copy_ext(encoded.data(), acl.get(), size) > 0 ? encoded : std::string();
}

void write_acl(const File& file, const std::string& acl) {
  const Acl decoded(acl.empty() ? ::acl_init(0) : ::acl_copy_int(acl.data()), ::acl_free);
  if (decoded) ::acl_set_fd_np(file.handle(), decoded.get(), ACL_TYPE_EXTENDED);
}

bool takes_any_order(const File& file) {
  struct statfs system {};
  return ::fstatfs(file.handle(), &system) == 0 && std::string_view(system.f_fstypename) == "apfs";
}

bool preallocate(const File& file, std::uint64_t size) {
  fstore_t request{F_ALLOCATEALL, F_PEOFPOSMODE, 0, static_cast<off_t>(size), 0};
  return ::fcntl(file.handle(), F_PREALLOCATE, &request) == 0;
}

std::filesystem::path own_program() {
  std::array<char, PATH_MAX> path{};
  auto size = static_cast<std::uint32_t>(path.size());
  std::error_code unknown;
  return ::_NSGetExecutablePath(path.data(), &size) == 0 ? std::filesystem::canonical(path.data(), unknown)
                                                         : "";
}

std::size_t terminal_columns(Stream stream) {
  winsize size{};
  return ::ioctl(descriptor_of(stream), TIOCGWINSZ, &size) == 0 ? size.ws_col : 0;
}

// Every Arm processor that runs macOS has the first two, and only the later ones have bfloat16.
ArmFeatures arm_features() { return {.crc32 = true, .pmull = true, .bfloat16 = false}; }

}  // namespace ferry::detail::os
