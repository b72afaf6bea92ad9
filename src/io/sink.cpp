#include "io/sink.h"

#include "base/text.h"

namespace ferry::detail {
namespace {

class FileSink final : public Sink {
 public:
  explicit FileSink(std::unique_ptr<os::OutputFile> file) : file_(std::move(file)) {}

  [[nodiscard]] bool sequential() const override { return file_->sequential(); }
  void reserve(std::uint64_t size) override { file_->reserve(size); }
  void write(std::uint64_t offset, std::span<const std::byte> block) override { file_->write(offset, block); }
  void commit() override { file_->commit(); }

 private:
  std::unique_ptr<os::OutputFile> file_;
};

}  // namespace

std::unique_ptr<Sink> file_sink(std::unique_ptr<os::OutputFile> file) {
  return std::make_unique<FileSink>(std::move(file));
}

std::unique_ptr<Sink> create_file(const std::filesystem::path& path, bool durable) {
  return file_sink(os::create_output(path, escaped(path.string()), {.durable = durable}));
}

void check_writable(const std::filesystem::path& path, std::uint64_t size, std::uint64_t others) {
  os::check_output(path, escaped(path.string()), size, others);
}

}  // namespace ferry::detail
