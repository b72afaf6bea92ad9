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

std::string spool_action(const std::filesystem::path& folder) {
  return text("use {} (TMPDIR) for a temporary copy of", escaped(folder.string()));
}

std::filesystem::path temporary_folder(std::string_view name) {
  try {
    return std::filesystem::temp_directory_path();
  } catch (const std::filesystem::filesystem_error& error) {
    fail_system(error.code().value(), spool_action(error.path1()), name);
  }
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
  const std::filesystem::path folder = temporary_folder(name);
  const std::string action = spool_action(folder);
  os::File file = os::create_temporary(folder, action, name);
  Buffer buffer;
  const std::span<std::byte> chunk = buffer.get(kMiB);
  std::uint64_t size = 0;
  while (const std::size_t count = next(chunk)) {
    os::append(file, chunk.first(count), action, name);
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
