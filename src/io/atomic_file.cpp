// Replaces a file so that its name always holds the whole old content or the whole new.
//
//   1. Open a file with no name (O_TMPFILE) in the target's folder, and so on its file system.
//   2. Reserve its size, so that a full disk fails at once, and write it.
//   3. Give it the old file's owner and permissions. If durable, fsync it.
//   4. Link it under the target's name. If that is taken, link it under a hidden name and rename that over
//      the target.
//   5. If durable, fsync the folder.
//
// Why this is safe. The old file is never opened for writing, so it may be the input, or mapped, and those
// who have it open keep its content. Only step 4 touches the name, with a link or rename that is atomic: of
// two writers the later wins whole. The data is on disk before the name can be, so a power cut cannot leave
// a name over missing data. Until step 4 the kernel frees the file when the process ends, even by SIGKILL.
//
// What can be left behind is a hidden `.ferry-*.tmp`, and only by a kill: between the link and the rename,
// or at any time on a file system without O_TMPFILE, such as NFS, where the file has that name from step 1.
#include "io/atomic_file.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <atomic>
#include <optional>
#include <random>
#include <vector>

#include "base/fail.h"
#include "io/buffer.h"
#include "io/descriptor.h"

namespace ferry::detail {
namespace {

/// From this size, bypassing the page cache saves more than it costs.
constexpr std::uint64_t kDirectFrom = 8 * kMiB;

constexpr const char* kAclAttribute = "system.posix_acl_access";

/// Independent of the target's name, which may already be as long as a name can be.
std::string hidden_name() {
  std::random_device random;
  return text(".ferry-{:08x}{:08x}.tmp", random(), random());
}

/// Who may use the file that is being replaced.
struct Permissions {
  struct stat status {};
  std::string acl;
};

std::string read_acl(const std::filesystem::path& path) {
  const ssize_t size = ::getxattr(path.c_str(), kAclAttribute, nullptr, 0);
  if (size <= 0) return {};
  std::string acl(static_cast<std::size_t>(size), '\0');
  return ::getxattr(path.c_str(), kAclAttribute, acl.data(), acl.size()) == size ? acl : std::string();
}

/// Does what is permitted: only root may give a file away, and some file systems have no modes. A refusal
/// leaves the file private to its writer.
void apply(const Permissions& old, int file) {
  if (::fchown(file, old.status.st_uid, old.status.st_gid) != 0) {
    [[maybe_unused]] const int refused = ::fchown(file, static_cast<uid_t>(-1), old.status.st_gid);
  }
  if (old.acl.empty()) {
    ::fremovexattr(file, kAclAttribute);  // One inherited from the folder.
  } else {
    ::fsetxattr(file, kAclAttribute, old.acl.data(), old.acl.size(), 0);
  }
  ::fchmod(file, old.status.st_mode & ALLPERMS);
}

class AtomicFile final : public Sink {
 public:
  AtomicFile(const std::filesystem::path& target, std::string name, const AtomicFileOptions& options)
      : name_(std::move(name)), leaf_(target.filename()), durable_(options.durable) {
    folder_ = open_at(AT_FDCWD, target.has_parent_path() ? target.parent_path().c_str() : ".",
                      O_PATH | O_DIRECTORY);
    check(static_cast<bool>(folder_));
    inspect_old_file(target);
    const mode_t mode = old_ ? 0600 : 0666;  // The kernel applies the umask.
    if (!options.try_unnamed || !open_unnamed(mode)) open_hidden(mode);
  }

  ~AtomicFile() override {
    file_ = {};  // First, or NFS would keep it under yet another name.
    if (!hidden_.empty()) ::unlinkat(folder_.get(), hidden_.c_str(), 0);
  }

  [[nodiscard]] bool sequential() const override { return false; }

  void reserve(std::uint64_t size) override {
    // Passing this limit would raise SIGXFSZ, which kills by default.
    rlimit limit{};
    if (::getrlimit(RLIMIT_FSIZE, &limit) == 0 && size > limit.rlim_cur) fail_system(EFBIG, "write", name_);
    if (size < kDirectFrom) return;
    if (uninterrupted([&] { return ::fallocate(file_.get(), 0, 0, static_cast<off_t>(size)); }) != 0) {
      check(errno != ENOSPC && errno != EDQUOT && errno != EFBIG && errno != EIO);
    }
    set_direct(true);
  }

  void write(std::uint64_t offset, std::span<const std::byte> block) override {
    // Direct I/O takes whole sectors, so the file's odd end waits for commit().
    const std::size_t odd = direct_ ? block.size() % kSinkAlignment : 0;
    if (odd != 0) {
      tail_.assign(block.end() - static_cast<std::ptrdiff_t>(odd), block.end());
      tail_offset_ = offset + block.size() - odd;
    }
    write_at(offset, block.first(block.size() - odd));
  }

  void commit() override {
    set_direct(false);
    write_at(tail_offset_, tail_);
    if (old_) apply(*old_, file_.get());
    if (durable_) check(sync(file_));
    // Network file systems report failed writes when a descriptor is closed.
    const int copy = ::fcntl(file_.get(), F_DUPFD_CLOEXEC, 0);
    check(copy < 0 || ::close(copy) == 0 || errno == EINTR);
    publish();
    if (!durable_ || sync_name()) return;
    const int code = errno;
    fail_system(code, "flush", name_ + ", which is written but may not survive a power cut");
  }

 private:
  void check(bool succeeded) const {
    if (!succeeded) fail_system(errno, "write", name_);
  }

  void inspect_old_file(const std::filesystem::path& target) {
    Permissions old;
    if (::fstatat(folder_.get(), leaf_.c_str(), &old.status, 0) != 0) {
      check(errno == ENOENT);
      return;
    }
    // A rename needs only the folder's permission, but a read-only file was made so to protect it.
    check(::faccessat(folder_.get(), leaf_.c_str(), W_OK, AT_EACCESS) == 0);
    old.acl = read_acl(target);
    old_ = std::move(old);
  }

  [[nodiscard]] std::string proc_path() const { return text("/proc/self/fd/{}", file_.get()); }

  /// Without privileges such a file can be linked only through /proc, which may not be mounted.
  bool open_unnamed(mode_t mode) {
    file_ = open_at(folder_.get(), ".", O_WRONLY | O_TMPFILE, mode);
    return file_ && ::access(proc_path().c_str(), F_OK) == 0;
  }

  void open_hidden(mode_t mode) {
    std::string hidden = hidden_name();
    Descriptor file = open_at(folder_.get(), hidden.c_str(), O_WRONLY | O_CREAT | O_EXCL, mode);
    check(static_cast<bool>(file));
    file_ = std::move(file);
    hidden_ = std::move(hidden);
  }

  /// A file system that refuses just stays buffered.
  void set_direct(bool direct) {
    if (::fcntl(file_.get(), F_SETFL, direct ? O_DIRECT : 0) == 0) direct_ = direct;
  }

  void write_at(std::uint64_t offset, std::span<const std::byte> bytes) {
    bool fell_back = false;
    while (!bytes.empty()) {
      const ssize_t count = uninterrupted(
          [&] { return ::pwrite(file_.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset)); });
      // Some file systems accept O_DIRECT and then refuse the writes, or want a larger alignment.
      if (count < 0 && errno == EINVAL && !std::exchange(fell_back, true)) {
        set_direct(false);
        continue;
      }
      if (count <= 0) fail_system(count < 0 ? errno : ENOSPC, "write", name_);
      offset += static_cast<std::size_t>(count);
      bytes = bytes.subspan(static_cast<std::size_t>(count));
    }
  }

  [[nodiscard]] bool link_as(const std::string& leaf) const {
    const std::string self = proc_path();
    return ::linkat(AT_FDCWD, self.c_str(), folder_.get(), leaf.c_str(), AT_SYMLINK_FOLLOW) == 0;
  }

  void publish() {
    if (hidden_.empty()) {
      std::string hidden = hidden_name();
      if (link_as(leaf_)) return;
      check(errno == EEXIST && link_as(hidden));
      hidden_ = std::move(hidden);
    }
    check(::renameat(folder_.get(), hidden_.c_str(), folder_.get(), leaf_.c_str()) == 0);
    hidden_.clear();
  }

  /// EINVAL means that the file system has nothing to flush.
  static bool sync(const Descriptor& what) {
    return uninterrupted([&] { return ::fsync(what.get()); }) == 0 || errno == EINVAL;
  }

  [[nodiscard]] bool sync_name() const {
    if (!sync(file_)) return false;  // Linking changed its link count.
    const Descriptor folder = open_at(folder_.get(), ".", O_RDONLY | O_DIRECTORY);
    return folder ? sync(folder) : ::syncfs(file_.get()) == 0;  // A drop box may be written but not read.
  }

  std::string name_;
  std::string leaf_;    ///< The target's name in its folder.
  std::string hidden_;  ///< The new file's name while it has one that is not the target's.
  bool durable_;
  std::optional<Permissions> old_;
  Descriptor folder_;
  Descriptor file_;
  std::atomic<bool> direct_ = false;
  std::vector<std::byte> tail_;
  std::uint64_t tail_offset_ = 0;
};

}  // namespace

std::unique_ptr<Sink> atomic_file(const std::filesystem::path& target, std::string name,
                                  const AtomicFileOptions& options) {
  return std::make_unique<AtomicFile>(target, std::move(name), options);
}

}  // namespace ferry::detail
