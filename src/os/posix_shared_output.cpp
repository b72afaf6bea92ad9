// Writes ranges of a file whose other ranges are being written by other processes, perhaps on other hosts.
//
// The file is opened only for writing and already has its full size. A network file system's client then has
// no reason to read or zero the rest of a page, and sends back only the bytes that were written to it.
// Direct I/O, which is not coherent with the page cache, is used only for pages that lie wholly in one write.
#include <fcntl.h>
#include <unistd.h>

#include <atomic>

#include "base/fail.h"
#include "os/posix.h"

namespace ferry::detail::os {
namespace {

File open_part(const std::filesystem::path& path) {
  return keep_from_forks([&] { return open_at(AT_FDCWD, path.c_str(), O_WRONLY | O_NOFOLLOW); });
}

class PosixSharedOutput final : public SharedOutput {
 public:
  PosixSharedOutput(const std::filesystem::path& path, std::string name)
      : name_(std::move(name)), cached_(open_part(path)) {
    require(static_cast<bool>(cached_));
    direct_ = open_part(path);
    takes_direct_ = direct_ && set_direct_io(direct_, true);
  }

  void set_size(std::uint64_t size) override {
    if (!preallocate(cached_, size)) require(errno != ENOSPC && errno != EDQUOT && errno != EIO);
    require(retry_interrupted([&] { return ::ftruncate(cached_.handle(), static_cast<off_t>(size)); }) == 0);
  }

  void write(std::uint64_t offset, std::span<const std::byte> bytes, bool aligned) override {
    while (!bytes.empty()) {
      const bool direct = aligned && takes_direct_;
      const ssize_t count = retry_interrupted([&] {
        return ::pwrite((direct ? direct_ : cached_).handle(), bytes.data(), one_request(bytes),
                        static_cast<off_t>(offset));
      });
      // Some file systems accept direct I/O and then refuse the writes.
      if (count < 0 && errno == EINVAL && direct) {
        takes_direct_ = false;
        continue;
      }
      if (count <= 0) fail_system(count < 0 ? errno : ENOSPC, "write", name_);
      offset += static_cast<std::size_t>(count);
      bytes = bytes.subspan(static_cast<std::size_t>(count));
    }
  }

  void finish(bool durable) override {
    if (durable) require(flush_to_disk(cached_));
    // A network file system sends the writes, and reports those that failed, when a descriptor is closed.
    require(close_a_copy(cached_));
  }

 private:
  void require(bool succeeded) const {
    if (!succeeded) fail_system(errno, "write", name_);
  }

  std::string name_;
  File cached_;
  File direct_;
  std::atomic<bool> takes_direct_ = false;
};

}  // namespace

std::unique_ptr<SharedOutput> open_shared_output(const std::filesystem::path& path, std::string name) {
  return std::make_unique<PosixSharedOutput>(path, std::move(name));
}

}  // namespace ferry::detail::os
