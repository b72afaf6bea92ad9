#include "io/sources/url_source.h"

#include "base/text.h"
#include "io/damage.h"
#include "io/sources/rereading.h"

namespace ferry::detail {
namespace {

class UrlSource final : public Source {
 public:
  UrlSource(std::string name, std::shared_ptr<Reader> reader, std::shared_ptr<UrlSystem> system)
      : Source(std::move(name), reader->size(), Access::bulk),
        reader_(std::move(reader)),
        system_(std::move(system)) {}

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    require_within(*this, offset, out.size());
    reader_->read(offset, out);
  }

  void keep(std::uint64_t offset, std::uint64_t size) const {
    if (auto* keeping = dynamic_cast<KeepingReader*>(reader_.get())) keeping->keep(offset, size);
  }

  [[nodiscard]] const std::shared_ptr<UrlSystem>& urls() const { return system_; }

 private:
  std::shared_ptr<Reader> reader_;
  std::shared_ptr<UrlSystem> system_;
};

}  // namespace

SourcePtr url_source(const std::filesystem::path& url) {
  const std::shared_ptr<UrlSystem> system = url_system(url);
  return std::make_shared<UrlSource>(escaped(url.string()), system->open(url_text(url)), system);
}

void expect_rereading(const Blob& blob) {
  if (const auto* url = dynamic_cast<const UrlSource*>(blob.source.get()))
    url->keep(blob.offset, (blob.framing == nullptr ? 0 : blob.known_distance) + blob.stored_size);
}

std::shared_ptr<UrlSystem> url_system_of(std::span<const SourcePtr> inputs) {
  for (const SourcePtr& input : inputs) {
    if (const auto* url = dynamic_cast<const UrlSource*>(input.get())) return url->urls();
  }
  return nullptr;
}

}  // namespace ferry::detail
