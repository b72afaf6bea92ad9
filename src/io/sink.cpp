// Decides what an output path names. A regular file, or none yet, is replaced by the protocol that
// atomic_file.cpp explains. Anything else has no old content to protect, and is written as a stream.
#include "io/sink.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <optional>

#include "base/fail.h"
#include "io/atomic_file.h"
#include "io/descriptor.h"

namespace ferry::detail {
namespace {

namespace fs = std::filesystem;

class StreamSink final : public Sink {
 public:
  StreamSink(const fs::path& path, std::string name, bool durable)
      : name_(std::move(name)),
        durable_(durable),
        stream_(open_at(AT_FDCWD, path.c_str(), O_WRONLY | O_NOCTTY)) {
    if (!stream_) fail_system(errno, "write", name_);
  }

  [[nodiscard]] bool sequential() const override { return true; }

  void write(std::uint64_t /*offset*/, std::span<const std::byte> block) override {
    write_all(stream_, block, "write", name_);
  }

  void commit() override {
    // Pipes and terminals cannot be synchronised, and say so in one of these two ways.
    if (durable_ && ::fsync(stream_.get()) != 0 && errno != EINVAL && errno != EROFS) {
      fail_system(errno, "write", name_);
    }
    stream_ = {};
  }

 private:
  std::string name_;
  bool durable_;
  Descriptor stream_;
};

bool is_in_proc(const fs::path& link) {
  struct statfs system {};
  const fs::path folder = link.parent_path() / ".";
  return ::statfs(folder.c_str(), &system) == 0 && system.f_type == PROC_SUPER_MAGIC;
}

/// Where a chain of symlinks ends, whether or not a file is there. Nothing if it ends in an open
/// descriptor, as /dev/stdout does: whoever holds that would not see a file put in its place.
std::optional<fs::path> follow_links(fs::path path, const std::string& name) {
  constexpr int kMostLinks = 40;
  for (int followed = 0; followed <= kMostLinks; ++followed) {
    std::error_code not_a_link;
    const fs::path next = fs::read_symlink(path, not_a_link);
    if (not_a_link) return path;
    if (is_in_proc(path)) return std::nullopt;
    path = path.parent_path() / next;
  }
  fail_system(ELOOP, "write", name);
}

}  // namespace

void check_writable(const fs::path& path, std::uint64_t /*size*/) {
  const std::string name = escaped(path.string());
  std::error_code ignored;
  if (std::filesystem::is_directory(path, ignored)) fail_system(EISDIR, "write", name);
  if (std::filesystem::is_other(path, ignored)) return;
  const std::filesystem::path target =
      std::filesystem::exists(path, ignored) ? std::filesystem::canonical(path, ignored) : path;
  if (::access((target.parent_path() / ".").c_str(), W_OK) != 0) fail_system(errno, "write", name);
}

std::unique_ptr<Sink> create_file(const fs::path& path, bool durable) {
  std::string name = escaped(path.native());
  // Asking the kernel first also applies its rules on whose symlinks may be followed.
  struct stat status {};
  const bool exists = ::stat(path.c_str(), &status) == 0;
  if (!exists && (errno != ENOENT || path.empty())) fail_system(errno, "write", name);
  if (S_ISDIR(status.st_mode)) fail_system(EISDIR, "write", name);

  const auto target = exists && !S_ISREG(status.st_mode) ? std::nullopt : follow_links(path, name);
  if (!target && S_ISREG(status.st_mode) && status.st_size > 0) {
    fail(ErrorKind::unsupported,
         text("{} leads to a file that holds data, which writing through a descriptor would destroy.", name),
         "Give that file's own name, under which it is replaced atomically, or empty it first.");
  }
  if (!target) return std::make_unique<StreamSink>(path, std::move(name), durable);
  if (!target->has_filename()) fail_system(EISDIR, "write", name);
  return atomic_file(*target, std::move(name), {.durable = durable});
}

}  // namespace ferry::detail
