#include "io/folder_lock.h"

#include <fcntl.h>
#include <sys/file.h>

#include <chrono>
#include <thread>

namespace ferry::detail {

Descriptor lock_folder(const std::filesystem::path& folder, const std::function<void()>& waiting) {
  Descriptor lock = open_at(AT_FDCWD, (folder / ".").c_str(), O_RDONLY | O_DIRECTORY);
  while (lock && ::flock(lock.get(), LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK && errno != EINTR) return {};
    waiting();
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  return lock;
}

}  // namespace ferry::detail
