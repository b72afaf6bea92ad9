#include "io/sink.h"

#include "base/text.h"
#include "base/urls.h"

namespace ferry::detail {
namespace {

class FileSink final : public Sink {
 public:
  explicit FileSink(std::unique_ptr<os::OutputFile> file) : file_(std::move(file)) {}

  [[nodiscard]] bool sequential() const override { return file_->sequential(); }
  void reserve(std::uint64_t size) override { file_->reserve(size); }
  void write(std::uint64_t offset, std::span<const std::byte> block) override { file_->write(offset, block); }
  bool clone(const os::File& from, std::uint64_t from_offset, std::uint64_t offset,
             std::uint64_t size) override {
    return file_->clone(from, from_offset, offset, size);
  }
  void commit() override { file_->commit(); }

 private:
  std::unique_ptr<os::OutputFile> file_;
};

class UrlSink final : public Sink {
 public:
  explicit UrlSink(const std::filesystem::path& url) : system_(url_system(url)), name_(url_text(url)) {}

  [[nodiscard]] bool sequential() const override { return true; }
  void reserve(std::uint64_t size) override { size_ = size; }
  void write(std::uint64_t /*offset*/, std::span<const std::byte> block) override { upload().write(block); }
  void commit() override { upload().commit(); }

 private:
  /// The upload starts late, since the size of its parts depends on the size of the file.
  Upload& upload() {
    if (!upload_) upload_ = system_->create(name_, size_);
    return *upload_;
  }

  std::shared_ptr<UrlSystem> system_;
  std::string name_;
  std::uint64_t size_ = 0;
  std::unique_ptr<Upload> upload_;
};

}  // namespace

std::unique_ptr<Sink> file_sink(std::unique_ptr<os::OutputFile> file) {
  return std::make_unique<FileSink>(std::move(file));
}

std::unique_ptr<Sink> create_file(const std::filesystem::path& path, bool durable) {
  if (is_url(path)) return std::make_unique<UrlSink>(path);
  return file_sink(os::create_output(path, escaped(path.string()), {.durable = durable}));
}

void check_writable(const std::filesystem::path& path, std::uint64_t size, std::uint64_t others) {
  if (is_url(path)) return static_cast<void>(url_system(path));
  os::check_output(path, escaped(path.string()), size, others);
}

}  // namespace ferry::detail
