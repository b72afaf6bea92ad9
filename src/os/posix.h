// What the POSIX source files of this folder need from each other. Nothing outside src/os includes it.
//
// As with a system call, a function here that returns false or an empty File leaves the reason in errno.
#pragma once

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <filesystem>
#include <string>

#include "os/os.h"

namespace ferry::detail::os {

/// Repeats a system call for as long as signals interrupt it.
template <typename Call>
auto retry_interrupted(const Call& call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

/// Returns how many of `bytes` to read or write in one call. macOS refuses 2 GiB or more.
inline std::size_t one_request(std::span<const std::byte> bytes) {
  return std::min(bytes.size(), std::size_t{1} << 30);
}

// posix.cpp defines these.

/// Calls openat, and keeps child processes from inheriting the file.
[[nodiscard]] File open_at(int folder, const char* path, int flags, unsigned mode = 0);

[[nodiscard]] int descriptor_of(Stream stream) noexcept;

// posix_fork.cpp defines these.

/// Returns the file that `open` returns, which no forked child will hold. `open` must not close a File.
[[nodiscard]] File keep_from_forks(const std::function<File()>& open);

/// Duplicates such a file and closes the duplicate. Returns false if that close fails.
[[nodiscard]] bool close_a_copy(const File& file);

/// Closes the handle of a File.
[[nodiscard]] bool close_handle(int handle) noexcept;

// linux.cpp, macos.cpp and portable.cpp each define these, as well as implementation(), own_program(),
// terminal_columns() and arm_features().

/// Returns once the file is on the disk. A file system that has nothing to flush counts as a success.
[[nodiscard]] bool flush_to_disk(const File& file);

/// Returns a file's access control list in the system's own encoding, or an empty string if it has none.
[[nodiscard]] std::string read_acl(const std::filesystem::path& path);
/// Sets the access control list where that is permitted. An empty `acl` removes it.
void write_acl(const File& file, const std::string& acl);

/// Returns true if the file's system is known to take writes in any order, which a mounted bucket does not.
[[nodiscard]] bool takes_any_order(const File& file);

/// Allocates disk space for the first `size` bytes.
[[nodiscard]] bool preallocate(const File& file, std::uint64_t size);

// linux.cpp and posix_fallbacks.cpp each define these, as well as advise() and usable_cores().

/// Opens a folder so that files can be named relative to it.
[[nodiscard]] File open_folder(const char* path);

/// Returns true if `path` itself, not what it links to, stands for an open descriptor, as /dev/fd/1 does.
[[nodiscard]] bool names_descriptor(const std::filesystem::path& path, bool is_link);

/// Creates a file in `folder` that has no name until link_unnamed() gives it one.
[[nodiscard]] File create_linkable(int folder, unsigned mode);
[[nodiscard]] bool link_unnamed(const File& file, int folder, const char* name);

/// Creates a private file in `folder`, for reading and writing, that can never get a name.
[[nodiscard]] File create_unnamed(const char* folder);

/// Makes a range of `file` share the disk blocks of a range of `from`.
[[nodiscard]] bool clone_range(const File& from, std::uint64_t from_offset, const File& file,
                               std::uint64_t offset, std::uint64_t size);

/// Makes writes bypass the page cache, or use it again.
[[nodiscard]] bool set_direct_io(const File& file, bool direct);

/// Flushes everything on the file system that holds `file`.
[[nodiscard]] bool flush_file_system(const File& file);

/// Opens the same file again, for reading and writing.
[[nodiscard]] File reopen_writable(const File& file);

/// Returns the mmap flags that the system adds when it maps a file.
[[nodiscard]] int extra_map_flags();

}  // namespace ferry::detail::os
