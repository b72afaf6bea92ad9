// Output files on POSIX systems. A pipe, a device or a descriptor has no old content to protect, and is
// written as a stream. A regular file is replaced so that its name always holds the whole old content or the
// whole new content:
//
//   1. Create a file in the target's folder, and so on its file system. It has no name where the system
//      allows that, and otherwise a hidden one.
//   2. Reserve its size where the system allows that, so that a full disk fails at once. Then write it.
//   3. Give it the old file's owner and permissions. If the write is to be durable, fsync it.
//   4. Rename it over the target. An unnamed file is linked under the target's name if that is free, and
//      otherwise gets a hidden name first.
//   5. If the write is to be durable, fsync the folder.
//
// This is safe for three reasons. The old file is never opened for writing, so it may be the input or be
// mapped, and whoever has it open keeps its content. Only step 4 touches the name, with a link or rename that
// is atomic, so of two writers the later one wins whole. The data is on disk before the name can be, so a
// power cut cannot leave a name over missing data.
//
// Only a kill can leave anything behind, namely the `.ferry-*.tmp` file if it had that name at the time. The
// kernel frees an unnamed file however the process ends.
//
// A mounted bucket takes writes only in order, so an unknown file system without unnamed files gets them that
// way. Some such mounts cannot rename either. The finished hidden file is then copied over the target, which
// is not atomic. The old content is still touched only once the new one is whole, and the hidden file stays
// until the copy is, so one of the two always holds a whole checkpoint.
#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <optional>
#include <thread>
#include <vector>

#include "base/fail.h"
#include "os/posix.h"

namespace ferry::detail::os {
namespace {

namespace fs = std::filesystem;

/// From this size up, bypassing the page cache saves more time than it costs.
constexpr std::uint64_t kDirectIoThreshold = 8 << 20;

constexpr std::size_t kCopySize = 4 << 20;

void check(bool succeeded, std::string_view name) {
  if (!succeeded) fail_system(errno, "write", name);
}

/// The folder of a target. It is held open, so a write survives a change of the current folder.
class Folder {
 public:
  Folder(const fs::path& path, std::string_view name) : open_(open_folder(path.c_str())) {
    check(open_ || errno == EACCES, name);
    // Some systems cannot open a folder that may be written but not read. Its path has to serve instead.
    std::error_code error;
    if (!open_) prefix_ = fs::absolute(path, error);
    if (error) fail_system(error.value(), "write", name);
  }

  /// Together these name a file of the folder for openat and its relatives.
  [[nodiscard]] int handle() const { return open_ ? open_.handle() : AT_FDCWD; }
  [[nodiscard]] fs::path entry(const fs::path& filename) const { return prefix_ / filename; }

 private:
  File open_;
  fs::path prefix_;
};

/// Says who may use the file that is being replaced.
struct Permissions {
  struct stat status {};
  std::string acl;
};

/// A regular file that is to be created or replaced.
struct Target {
  fs::path path;  ///< It is no symlink.
  Folder folder;
  fs::path entry;                    ///< It is relative to folder.handle().
  std::optional<Permissions> old{};  ///< It is empty if there is no file yet.
};

/// Returns where a chain of symlinks ends, whether or not a file is there. Returns nothing if the chain ends
/// in an open descriptor, as /dev/stdout does, since its holder would not see a file put in its place.
std::optional<fs::path> follow_links(fs::path path, std::string_view name) {
  constexpr int kMaxLinks = 40;
  for (int followed = 0; followed <= kMaxLinks; ++followed) {
    std::error_code not_a_link;
    const fs::path next = fs::read_symlink(path, not_a_link);
    if (names_descriptor(path, !not_a_link)) return std::nullopt;
    if (not_a_link) return path;
    path = path.parent_path() / next;
  }
  fail_system(ELOOP, "write", name);
}

/// Makes the checks that a write and a dry run share, and changes nothing. Returns the file to replace, or
/// nothing if `path` is to be written as a stream.
std::optional<Target> preflight(const fs::path& path, std::string_view name) {
  refuse_null_byte(path, name);
  // Asking the kernel first also applies its rules on whose symlinks may be followed.
  struct stat status {};
  const bool exists = ::stat(path.c_str(), &status) == 0;
  check(exists || (errno == ENOENT && !path.empty()), name);
  if (S_ISDIR(status.st_mode)) fail_system(EISDIR, "write", name);

  const auto file = exists && !S_ISREG(status.st_mode) ? std::nullopt : follow_links(path, name);
  if (!file && S_ISREG(status.st_mode) && status.st_size > 0) {
    fail(ErrorKind::unsupported,
         text("{} leads to a file that holds data, which writing through a descriptor would destroy.", name),
         "Give that file's own name, under which it is replaced atomically, or empty it first.");
  }
  if (!file) return std::nullopt;
  if (!file->has_filename()) fail_system(EISDIR, "write", name);

  Folder folder(file->has_parent_path() ? file->parent_path() : ".", name);
  fs::path entry = folder.entry(file->filename());
  std::optional<Permissions> old;
  if (::fstatat(folder.handle(), entry.c_str(), &status, 0) == 0) {
    // A rename needs only the folder's permission, but whoever made the file read-only meant to protect it.
    check(::faccessat(folder.handle(), entry.c_str(), W_OK, AT_EACCESS) == 0, name);
    old = Permissions{status, read_acl(*file)};
  } else {
    check(errno == ENOENT, name);
  }
  return Target{*file, std::move(folder), std::move(entry), std::move(old)};
}

/// Writing beyond this limit would raise SIGXFSZ, which kills the process by default.
void check_size_limit(std::uint64_t size, std::string_view name) {
  rlimit limit{};
  if (::getrlimit(RLIMIT_FSIZE, &limit) == 0 && size > limit.rlim_cur) fail_system(EFBIG, "write", name);
}

/// Predicts a full disk for a dry run. A real write finds out by trying.
void check_free_space(const Folder& folder, std::uint64_t size, std::string_view name) {
  struct statvfs disk {};
  const int result = folder.handle() == AT_FDCWD ? ::statvfs(folder.entry(".").c_str(), &disk)
                                                 : ::fstatvfs(folder.handle(), &disk);
  if (result != 0 || disk.f_blocks == 0 || disk.f_frsize == 0) return;  // This file system reports no size.
  const std::uint64_t blocks = ::geteuid() == 0 ? disk.f_bfree : disk.f_bavail;
  if ((size + disk.f_frsize - 1) / disk.f_frsize > blocks) fail_system(ENOSPC, "write", name);
}

/// Copies as much as is permitted: only root may give a file away, and some file systems have no modes. A
/// refusal leaves the file private to its writer.
void copy_permissions(const Permissions& old, const File& file) {
  if (::fchown(file.handle(), old.status.st_uid, old.status.st_gid) != 0) {
    [[maybe_unused]] const int refused = ::fchown(file.handle(), static_cast<uid_t>(-1), old.status.st_gid);
  }
  write_acl(file, old.acl);  // An empty list removes the one that the file inherited from its folder.
  ::fchmod(file.handle(), old.status.st_mode & 07777);
}

class StreamOutput final : public OutputFile {
 public:
  StreamOutput(const fs::path& path, std::string name, bool durable)
      : name_(std::move(name)),
        durable_(durable),
        stream_(open_at(AT_FDCWD, path.c_str(), O_WRONLY | O_NOCTTY)) {
    check(static_cast<bool>(stream_), name_);
    // Opening a pipe waits for its reader, and a fork must not wait for that too.
    stream_ = keep_from_forks([&] { return std::move(stream_); });
  }

  [[nodiscard]] bool sequential() const override { return true; }

  void reserve(std::uint64_t /*size*/) override {}

  void write(std::uint64_t /*offset*/, std::span<const std::byte> block) override {
    append(stream_, block, "write", name_);
  }

  bool clone(const File& /*from*/, std::uint64_t /*from_offset*/, std::uint64_t /*offset*/,
             std::uint64_t /*size*/) override {
    return false;
  }

  void commit() override {
    // Some pipes and terminals say with EROFS that they cannot be flushed.
    if (durable_) check(flush_to_disk(stream_) || errno == EROFS, name_);
    stream_ = {};
  }

 private:
  std::string name_;
  bool durable_;
  File stream_;
};

class AtomicOutput final : public OutputFile {
 public:
  AtomicOutput(Target target, std::string name, const OutputOptions& options)
      : name_(std::move(name)), durable_(options.durable), target_(std::move(target)) {
    const unsigned mode = target_.old ? 0600 : 0666;  // The kernel applies the umask.
    if (options.try_unnamed) file_ = create_linkable(folder(), mode);
    if (file_) return;
    hidden_ = target_.folder.entry(options.hidden_name.empty() ? hidden_name() : options.hidden_name);
    file_ = open_for_writing(hidden_, O_EXCL, mode);
    check(static_cast<bool>(file_), name_);
    in_order_ = !takes_any_order(file_);
  }

  ~AtomicOutput() override {
    file_ = {};  // NFS would keep a file that is removed while open under yet another name.
    if (!hidden_.empty()) ::unlinkat(folder(), hidden_.c_str(), 0);
  }

  [[nodiscard]] bool sequential() const override { return in_order_; }

  void reserve(std::uint64_t size) override {
    check_size_limit(size, name_);
    if (size < kDirectIoThreshold || in_order_) return;
    if (!preallocate(file_, size)) {
      check(errno != ENOSPC && errno != EDQUOT && errno != EFBIG && errno != EIO, name_);
    }
    set_direct(true);
  }

  void write(std::uint64_t offset, std::span<const std::byte> block) override {
    // Direct I/O takes only whole sectors, so the unaligned end of the file waits for commit().
    const std::size_t unaligned = direct_ ? block.size() % kBlockAlignment : 0;
    if (unaligned != 0) {
      tail_.assign(block.end() - static_cast<std::ptrdiff_t>(unaligned), block.end());
      tail_offset_ = offset + block.size() - unaligned;
    }
    write_at(offset, block.first(block.size() - unaligned));
  }

  bool clone(const File& from, std::uint64_t from_offset, std::uint64_t offset, std::uint64_t size) override {
    check_size_limit(offset + size, name_);
    return !in_order_ && clone_range(from, from_offset, file_, offset, size);
  }

  void commit() override {
    if (direct_) set_direct(false);
    write_at(tail_offset_, tail_);
    finish_file();
    publish();
    if (!durable_ || flush_name()) return;
    const int code = errno;
    fail_system(code, "flush", name_ + ", which is written but may not survive a power cut");
  }

 private:
  [[nodiscard]] int folder() const { return target_.folder.handle(); }

  [[nodiscard]] File open_for_writing(const fs::path& entry, int flags, unsigned mode) const {
    return keep_from_forks(
        [&] { return open_at(folder(), entry.c_str(), O_WRONLY | O_CREAT | flags, mode); });
  }

  void finish_file() {
    if (target_.old) copy_permissions(*target_.old, file_);
    if (durable_) check(flush_to_disk(file_), name_);
    // Network file systems and mounted buckets report failed writes when a descriptor is closed.
    check(close_a_copy(file_), name_);
  }

  /// If the system refuses, the file stays as it was.
  void set_direct(bool direct) {
    if (set_direct_io(file_, direct)) direct_ = direct;
  }

  void write_at(std::uint64_t offset, std::span<const std::byte> bytes) {
    bool fell_back = false;
    while (!bytes.empty()) {
      const ssize_t count = retry_interrupted([&] {
        return ::pwrite(file_.handle(), bytes.data(), one_request(bytes), static_cast<off_t>(offset));
      });
      // Some file systems accept direct I/O and then refuse the writes, or want a larger alignment.
      if (count < 0 && errno == EINVAL && !std::exchange(fell_back, true)) {
        set_direct(false);
        continue;
      }
      if (count <= 0) fail_system(count < 0 ? errno : ENOSPC, "write", name_);
      offset += static_cast<std::size_t>(count);
      bytes = bytes.subspan(static_cast<std::size_t>(count));
    }
  }

  void publish() {
    if (hidden_.empty()) {
      fs::path hidden = target_.folder.entry(hidden_name());
      if (link_unnamed(file_, folder(), target_.entry.c_str())) return;
      check(errno == EEXIST && link_unnamed(file_, folder(), hidden.c_str()), name_);
      hidden_ = std::move(hidden);
    }
    if (rename_to(target_.entry)) return hidden_.clear();
    const int code = errno;
    // The same codes can concern only this target, as in a sticky folder. Another name tells the two apart.
    const bool may_lack_rename = code == ENOSYS || code == ENOTSUP || code == EPERM || code == EXDEV;
    if (!may_lack_rename || rename_to(target_.folder.entry(hidden_name()))) fail_system(code, "write", name_);
    copy_over_target();
  }

  [[nodiscard]] bool rename_to(fs::path entry) {
    if (::renameat(folder(), hidden_.c_str(), folder(), entry.c_str()) != 0) return false;
    hidden_ = std::move(entry);
    return true;
  }

  /// Publishes the hidden file where nothing can be renamed.
  void copy_over_target() {
    file_ = {};  // A mounted bucket lets nobody read a file that is open for writing.
    const File whole = reopen_hidden();
    const unsigned mode = target_.old ? 0600 : 0666;
    file_ = open_for_writing(target_.entry, O_TRUNC, mode);
    // A mount may allow deleting a file but not overwriting it.
    if (!file_ && errno == EPERM && target_.old) {
      check(::unlinkat(folder(), target_.entry.c_str(), 0) == 0, name_);
    } else {
      check(static_cast<bool>(file_), name_);
    }
    const fs::path kept = std::exchange(hidden_, {});  // The old content may be gone from here on.
    try {
      if (!file_) file_ = open_for_writing(target_.entry, O_EXCL, mode);
      check(static_cast<bool>(file_), name_);
      std::vector<std::byte> block(kCopySize);
      std::uint64_t offset = 0;
      while (const std::size_t count = read(whole, offset, block, name_)) {
        write_at(offset, std::span(block).first(count));
        offset += count;
      }
      finish_file();
    } catch (const Error& error) {
      throw Error(ErrorKind::io,
                  text("{} Its file system cannot rename, so it may now be incomplete.", error.cause()),
                  text("The whole new file is {}. Copy that over it.",
                       escaped((target_.path.parent_path() / kept.filename()).string())),
                  error.system_code());
    }
    hidden_ = kept;  // The destructor removes it.
  }

  /// A mount hears of a close only a moment later, and until then it refuses readers.
  [[nodiscard]] File reopen_hidden() const {
    constexpr int kTries = 100;
    for (int tries = 1;; ++tries) {
      File file = keep_from_forks([&] { return open_at(folder(), hidden_.c_str(), O_RDONLY); });
      if (file) return file;
      check((errno == EPERM || errno == EBUSY) && tries < kTries, name_);
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
    }
  }

  [[nodiscard]] bool flush_name() const {
    if (!flush_to_disk(file_)) return false;  // Linking changed the file's link count.
    const File readable = open_at(folder(), target_.folder.entry(".").c_str(), O_RDONLY | O_DIRECTORY);
    return readable ? flush_to_disk(readable)
                    : flush_file_system(file_);  // A folder may be writable but unreadable.
  }

  std::string name_;
  bool durable_;
  Target target_;
  fs::path hidden_;  ///< It is empty unless the new file has a hidden name at the moment.
  File file_;
  bool in_order_ = false;
  std::atomic<bool> direct_ = false;
  std::vector<std::byte> tail_;
  std::uint64_t tail_offset_ = 0;
};

}  // namespace

std::unique_ptr<OutputFile> create_output(const fs::path& path, std::string name,
                                          const OutputOptions& options) {
  std::optional<Target> target = preflight(path, name);
  if (!target) return std::make_unique<StreamOutput>(path, std::move(name), options.durable);
  return std::make_unique<AtomicOutput>(std::move(*target), std::move(name), options);
}

fs::path replaced_file(const fs::path& path, const std::string& name) {
  if (const std::optional<Target> target = preflight(path, name)) return target->path;
  refuse_shared_stream(name);
}

void check_output(const fs::path& path, const std::string& name, std::uint64_t size, std::uint64_t others) {
  // After the shared checks, this asks whether the steps that change something would be permitted.
  const std::optional<Target> target = preflight(path, name);
  if (!target) {
    check(::faccessat(AT_FDCWD, path.c_str(), W_OK, AT_EACCESS) == 0, name);
    std::error_code ignored;
    if (fs::is_socket(path, ignored)) fail_system(ENXIO, "write", name);  // A socket cannot be opened.
    if (fs::is_regular_file(path, ignored)) check_size_limit(size, name);
    return;
  }
  // The folder of descriptors looks writable but takes no new files. The path names a closed descriptor.
  if (!target->old && names_descriptor(target->path, true)) fail_system(ENOENT, "write", name);
  const Folder& folder = target->folder;
  check(::faccessat(folder.handle(), folder.entry(".").c_str(), W_OK, AT_EACCESS) == 0, name);
  check_size_limit(size, name);
  check_free_space(folder, size + others, name);
}

}  // namespace ferry::detail::os
