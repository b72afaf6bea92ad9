#include "io/sources/file_pool.h"

#include <algorithm>
#include <cerrno>
#include <mutex>
#include <vector>

#include "base/fail.h"

namespace ferry::detail {

/// Holds the open files, with the latest at the end. A reader keeps its own reference, so a file is never
/// closed under it.
class FilePool::Recent {
 public:
  [[nodiscard]] SourcePtr find(const Source* member) {
    const std::scoped_lock lock(mutex_);
    const auto found = std::ranges::find(files_, member, &Open::member);
    if (found == files_.end()) return nullptr;
    std::rotate(found, found + 1, files_.end());
    return files_.back().file;
  }

  void add(const Source* member, SourcePtr file) {
    const std::scoped_lock lock(mutex_);
    if (files_.size() == kOpenFiles) files_.erase(files_.begin());
    files_.push_back({member, std::move(file)});
  }

  void remove(const Source* member) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(files_, [member](const Open& open) { return open.member == member; });
  }

 private:
  struct Open {
    const Source* member;
    SourcePtr file;
  };

  std::mutex mutex_;
  std::vector<Open> files_;
};

class FilePool::Member final : public Source {
 public:
  Member(const std::filesystem::path& path, const SourcePtr& file, std::shared_ptr<Recent> recent)
      : Source(file->name(), file->size()),
        path_(std::filesystem::absolute(path)),
        stamp_(os::stamp(*file->file(), name())),
        recent_(std::move(recent)) {
    recent_->add(this, file);
  }
  ~Member() override { recent_->remove(this); }

  void read(std::uint64_t offset, std::span<std::byte> out) const override { opened()->read(offset, out); }
  [[nodiscard]] std::shared_ptr<const os::File> file() const override { return opened()->file(); }

 private:
  [[nodiscard]] SourcePtr opened() const {
    SourcePtr file = recent_->find(this);
    if (file) return file;
    if (std::error_code ignored;
        std::filesystem::is_regular_file(path_, ignored) || (ignored && ignored.value() != ENOENT)) {
      file = open_file(path_);
    }
    if (!file || file->size() != size() || os::stamp(*file->file(), name()) != stamp_) {
      fail(ErrorKind::damaged, text("{} was changed or removed after the checkpoint was opened.", name()),
           "Another program is replacing the checkpoint. Wait until that has finished, then open it again.");
    }
    recent_->add(this, file);
    return file;
  }

  std::filesystem::path path_;
  os::FileStamp stamp_;
  std::shared_ptr<Recent> recent_;
};

FilePool::FilePool() : recent_(std::make_shared<Recent>()) { os::allow_open_files(kOpenFiles); }

SourcePtr FilePool::open(const std::filesystem::path& path) const {
  SourcePtr file = open_file(path);
  // A stream has been copied to a temporary file, and cannot be opened again.
  if (std::error_code ignored; !std::filesystem::is_regular_file(path, ignored)) return file;
  return std::make_shared<Member>(path, file, recent_);
}

}  // namespace ferry::detail
