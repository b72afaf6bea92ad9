// Keeps files that are being written, and locks, from forked children. O_CLOEXEC does nothing for a child
// that never calls exec, such as a DataLoader's worker. For as long as it lives, such a child would keep a
// deleted checkpoint's blocks allocated, a folder locked, or a pipe's reader from seeing the end.
//
// These files are listed here, and a handler of pthread_atfork replaces each by /dev/null in the child. Their
// numbers stay taken, so a File that the child destroys cannot close something else.
//
// A fork waits while such a file is being opened, so it cannot miss one. It does not wait for a close, which
// can take as long as an upload. A file therefore stays listed until it is closed, and the child replaces a
// number only if that still stands for the listed file.
#include <fcntl.h>
#include <pthread.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <mutex>
#include <vector>

#include "os/posix.h"

namespace ferry::detail::os {
namespace {

/// Describes an open file well enough to tell it from the next one that gets its number.
struct OpenFile {
  int handle = -1;
  int access = 0;
  dev_t device = 0;
  ino_t inode = 0;

  bool operator==(const OpenFile&) const = default;
};

OpenFile describe(int handle) {
  struct stat status {};
  if (::fstat(handle, &status) != 0) return {};
  return {handle, ::fcntl(handle, F_GETFL) & O_ACCMODE, status.st_dev, status.st_ino};
}

struct ParentFiles {
  struct Entry {
    OpenFile file;
    std::uint64_t serial;
  };

  std::mutex mutex;
  std::vector<Entry> entries;
  std::uint64_t serials = 0;
};

ParentFiles& parent_files();

/// This runs in the child, where only async-signal-safe calls may be made.
void drop_parent_files() {
  ParentFiles& files = parent_files();
  const int null = files.entries.empty() ? -1 : ::open("/dev/null", O_RDONLY | O_CLOEXEC);
  for (const ParentFiles::Entry& entry : files.entries) {
    const int handle = entry.file.handle;
    if (describe(handle) != entry.file) continue;
    null >= 0 && ::dup2(null, handle) >= 0 ? ::fcntl(handle, F_SETFD, FD_CLOEXEC) : ::close(handle);
  }
  if (null >= 0) ::close(null);
  files.entries.clear();
  files.mutex.unlock();
}

/// The list is never destroyed, since a thread may close a file while the process exits.
ParentFiles& parent_files() {
  static ParentFiles* const files = [] {
    ::pthread_atfork([] { parent_files().mutex.lock(); }, [] { parent_files().mutex.unlock(); },
                     drop_parent_files);
    return new ParentFiles;  // NOLINT(cppcoreguidelines-owning-memory)
  }();
  return *files;
}

}  // namespace

File keep_from_forks(const std::function<File()>& open) {
  ParentFiles& files = parent_files();
  File file;
  const std::scoped_lock lock(files.mutex);
  file = open();
  if (file) files.entries.push_back({describe(file.handle()), ++files.serials});
  return file;
}

bool close_a_copy(const File& file) {
  ParentFiles& files = parent_files();
  std::unique_lock lock(files.mutex);
  const int copy = ::fcntl(file.handle(), F_DUPFD_CLOEXEC, 0);
  if (copy < 0) return true;
  files.entries.push_back({describe(copy), ++files.serials});
  lock.unlock();
  return close_handle(copy);
}

bool close_handle(int handle) noexcept {
  ParentFiles& files = parent_files();
  std::unique_lock lock(files.mutex);
  const auto newest = std::find_if(files.entries.rbegin(), files.entries.rend(),
                                   [&](const auto& entry) { return entry.file.handle == handle; });
  const std::uint64_t serial = newest == files.entries.rend() ? 0 : newest->serial;
  lock.unlock();
  const bool closed = ::close(handle) == 0 || errno == EINTR;
  if (serial == 0) return closed;
  const int code = errno;
  lock.lock();
  std::erase_if(files.entries, [&](const auto& entry) { return entry.serial == serial; });
  errno = code;
  return closed;
}

}  // namespace ferry::detail::os
