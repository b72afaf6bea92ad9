#include "io/sources/spool.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <mutex>

#include "base/fail.h"
#include "io/buffer.h"
#include "io/damage.h"
#include "io/sources/file_source.h"

namespace ferry::detail {
namespace {

std::string temporary_folder() {
  const char* chosen = std::getenv("TMPDIR");  // NOLINT(concurrency-mt-unsafe): nothing here sets it.
  return chosen != nullptr && *chosen != '\0' ? chosen : "/tmp";
}

Descriptor unnamed_file(const std::string& folder) {
  if (Descriptor file = open_at(AT_FDCWD, folder.c_str(), O_RDWR | O_TMPFILE | O_EXCL, 0600)) return file;
  std::string path = folder + "/ferry-XXXXXX";
  Descriptor file(::mkostemp(path.data(), O_CLOEXEC));
  if (file) ::unlink(path.c_str());
  return file;
}

SourcePtr spool_source(const Source& source) {
  std::uint64_t done = 0;
  return spool(source.name(), [&](std::span<std::byte> out) {
    const std::size_t count = std::min<std::uint64_t>(out.size(), source.size() - done);
    if (count != 0) source.read(done, out.first(count));
    done += count;
    return count;
  });
}

class RewindLimiter final : public Source {
 public:
  explicit RewindLimiter(SourcePtr stream)
      : Source(stream->name(), stream->size(), Access::sequential), stream_(std::move(stream)) {}

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    require_within(*this, offset, out.size());
    const std::scoped_lock lock(mutex_);
    const bool rewinds = offset < position_;
    wasted_ += rewinds ? offset : offset - position_;
    position_ = offset + out.size();
    if (rewinds && !copy_ && wasted_ > kHarmlessWaste && wasted_ / 2 > size()) copy_ = spool_source(*stream_);
    (copy_ ? copy_ : stream_)->read(offset, out);
  }

 private:
  /// Small records are never worth a file descriptor each.
  static constexpr std::uint64_t kHarmlessWaste = 32 * kMiB;

  SourcePtr stream_;
  mutable std::mutex mutex_;
  mutable SourcePtr copy_;
  mutable std::uint64_t position_ = 0;
  mutable std::uint64_t wasted_ = 0;  ///< Bytes that the stream produced only to skip them.
};

}  // namespace

SourcePtr spool(std::string name, const std::function<std::size_t(std::span<std::byte>)>& next) {
  const std::string folder = temporary_folder();
  const std::string action = text("use {} (TMPDIR) for a temporary copy of", escaped(folder));
  Descriptor file = unnamed_file(folder);
  if (!file) fail_system(errno, action, name);
  Buffer buffer;
  const std::span<std::byte> chunk = buffer.get(kMiB);
  std::uint64_t size = 0;
  while (const std::size_t count = next(chunk)) {
    write_all(file, chunk.first(count), action, name);
    size += count;
  }
  return file_source(std::move(name), std::move(file), size);
}

SourcePtr limit_rewinds(SourcePtr source) {
  if (source->access() != Source::Access::sequential) return source;
  if (dynamic_cast<const RewindLimiter*>(source.get()) != nullptr) return source;
  return std::make_shared<RewindLimiter>(std::move(source));
}

}  // namespace ferry::detail
