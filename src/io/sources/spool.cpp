#include "io/sources/spool.h"

#include <algorithm>
#include <filesystem>
#include <mutex>

#include "base/fail.h"
#include "io/buffer.h"
#include "io/damage.h"
#include "io/sources/file_source.h"

namespace ferry::detail {
namespace {

std::filesystem::path temporary_folder(std::string_view name) {
  std::error_code error;
  std::filesystem::path folder = std::filesystem::temp_directory_path(error);
  if (!error) return folder;
  throw Error(ErrorKind::io,
              text("cannot find a folder for a temporary copy of {}, with TMPDIR set to \"{}\": {}.", name,
                   escaped(os::environment("TMPDIR")), error.message()),
              "Set TMPDIR to a folder that exists.", error.value());
}

class RewindLimiter final : public Source {
 public:
  explicit RewindLimiter(SourcePtr stream)
      : Source(stream->name(), stream->size(), Access::sequential), stream_(std::move(stream)) {}

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    require_within(*this, offset, out.size());
    const std::scoped_lock lock(mutex_);
    const bool rewinds = offset < position_;
    skipped_ += rewinds ? offset : offset - position_;
    position_ = offset + out.size();
    if (rewinds && !copy_ && skipped_ > kMinSkippedBytes && skipped_ / 2 > size()) copy_ = spool(*stream_);
    (copy_ ? copy_ : stream_)->read(offset, out);
  }

 private:
  /// Until this much has been skipped nothing is spooled, so that small records do not each hold a file open.
  static constexpr std::uint64_t kMinSkippedBytes = 32 * kMiB;

  SourcePtr stream_;
  mutable std::mutex mutex_;
  mutable SourcePtr copy_;
  mutable std::uint64_t position_ = 0;
  mutable std::uint64_t skipped_ = 0;  ///< The bytes that the stream has produced but nobody wanted.
};

}  // namespace

SourcePtr spool(std::string name, const std::function<std::size_t(std::span<std::byte>)>& next) {
  const std::filesystem::path folder = temporary_folder(name);
  const std::string action = text("use {} (TMPDIR) for a temporary copy of", escaped(folder.string()));
  os::File file = os::create_temporary(folder, action, name);
  Buffer buffer;
  const std::span<std::byte> chunk = buffer.get(8 * kMiB);  // A remote source makes a request for each.
  std::uint64_t size = 0;
  while (const std::size_t count = next(chunk)) {
    os::append(file, chunk.first(count), action, name);
    size += count;
  }
  return file_source(std::move(name), std::move(file), size);
}

SourcePtr spool(const Source& source) {
  std::uint64_t done = 0;
  return spool(source.name(), [&](std::span<std::byte> out) {
    const std::size_t count = std::min<std::uint64_t>(out.size(), source.size() - done);
    if (count != 0) source.read(done, out.first(count));
    done += count;
    return count;
  });
}

SourcePtr limit_rewinds(SourcePtr source) {
  if (source->access() != Source::Access::sequential) return source;
  if (dynamic_cast<const RewindLimiter*>(source.get()) != nullptr) return source;
  return std::make_shared<RewindLimiter>(std::move(source));
}

}  // namespace ferry::detail
