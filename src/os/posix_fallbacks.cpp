// The steps of posix.h that only Linux has a better way for. This file uses only POSIX.1-2008 and MAP_ANON.
//
// POSIX has no unnamed files and no direct I/O. Those steps report that they are unsupported, and
// posix_output.cpp then writes a hidden file through the page cache. The replacement is just as atomic and
// durable.
//
// Three things that Linux does through /proc and madvise are done in other ways:
//
//   - A path stands for a descriptor if it lies in /dev/fd, under whichever name that folder is reached.
//   - A file is reopened for a shared mapping by its path, and then checked to be the same file.
//   - Memory is freed by mapping fresh zero pages over it. Unmapping it instead would let another thread
//     get the addresses, and lose them when the whole region is unmapped later.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <thread>

#include "os/posix.h"

namespace ferry::detail::os {
namespace {

/// Returns false or an empty File, as a step does that has failed.
template <typename Result>
Result failure(int code = ENOTSUP) {
  errno = code;
  return {};
}

bool is_same_file(const struct stat& a, const struct stat& b) {
  return a.st_dev == b.st_dev && a.st_ino == b.st_ino;
}

}  // namespace

File open_folder(const char* path) { return open_at(AT_FDCWD, path, O_RDONLY | O_DIRECTORY); }

bool names_descriptor(const std::filesystem::path& path, bool is_link) {
  // This is held open because a virtual file system may give a folder a new inode number once it is unused.
  const File held = open_folder("/dev/fd");
  struct stat descriptors {};
  struct stat folder {};
  if (::stat("/dev/fd", &descriptors) != 0 || ::stat((path.parent_path() / ".").c_str(), &folder) != 0)
    return false;
  if (is_same_file(folder, descriptors)) return true;
  // Where /dev/fd lies on a file system of its own, the other links there lead to other processes' files.
  struct stat devices {};
  return is_link && folder.st_dev == descriptors.st_dev && ::stat("/dev", &devices) == 0 &&
         devices.st_dev != descriptors.st_dev;
}

File create_linkable(int /*folder*/, unsigned /*mode*/) { return failure<File>(); }
bool link_unnamed(const File& /*file*/, int /*folder*/, const char* /*name*/) { return failure<bool>(); }
File create_unnamed(const char* /*folder*/) { return failure<File>(); }

bool clone_range(const File& /*from*/, std::uint64_t /*from_offset*/, const File& /*file*/,
                 std::uint64_t /*offset*/, std::uint64_t /*size*/) {
  return false;
}

File reopen_direct(const File& /*file*/) { return {}; }

bool is_uncached(const File& /*file*/, std::uint64_t /*offset*/) { return false; }

bool set_direct_io(const File& /*file*/, bool /*direct*/) { return failure<bool>(); }

bool flush_file_system(const File& /*file*/) {
  ::sync();
  return true;
}

File reopen_writable(const File& file) {
  if ((::fcntl(file.handle(), F_GETFL) & O_ACCMODE) == O_RDWR) {
    return File(::fcntl(file.handle(), F_DUPFD_CLOEXEC, 0));
  }
  if (file.path().empty()) return failure<File>(EACCES);
  File writable = open_at(AT_FDCWD, file.path().c_str(), O_RDWR | O_NOCTTY);
  struct stat before {};
  struct stat now {};
  if (!writable || ::fstat(file.handle(), &before) != 0 || ::fstat(writable.handle(), &now) != 0) return {};
  return is_same_file(before, now) ? std::move(writable) : failure<File>(ESTALE);
}

int extra_map_flags() { return 0; }

void advise(std::span<std::byte> range, Advice advice) noexcept {
  if (advice != Advice::discard && advice != Advice::reclaimable) return;
  // If this fails, the memory is freed with the rest of its mapping.
  [[maybe_unused]] const void* const replaced =
      ::mmap(range.data(), range.size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_FIXED, -1, 0);
}

std::size_t usable_cores() { return std::max(1U, std::thread::hardware_concurrency()); }

}  // namespace ferry::detail::os
