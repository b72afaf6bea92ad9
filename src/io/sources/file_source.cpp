#include "io/sources/file_source.h"

#include "base/fail.h"
#include "io/damage.h"

namespace ferry::detail {
namespace {

class FileSource final : public Source {
 public:
  FileSource(std::string name, os::File file, std::uint64_t size)
      : Source(std::move(name), size), file_(std::make_shared<const os::File>(std::move(file))) {}

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    require_within(*this, offset, out.size());
    while (!out.empty()) {
      const std::size_t count = os::read(*file_, offset, out, name());
      if (count == 0) fail_shrunk();
      offset += count;
      out = out.subspan(count);
    }
  }

  [[nodiscard]] std::shared_ptr<const os::File> file() const override { return file_; }

 private:
  [[noreturn]] void fail_shrunk() const {
    fail(ErrorKind::damaged,
         text("{} was truncated while it was being read: it shrank from the {} that it had when opened.",
              name(), counted(size(), "byte")),
         "Another program is changing it. Wait until that has finished, then try again.");
  }

  std::shared_ptr<const os::File> file_;
};

}  // namespace

SourcePtr file_source(std::string name, os::File file, std::uint64_t size) {
  return std::make_shared<FileSource>(std::move(name), std::move(file), size);
}

}  // namespace ferry::detail
