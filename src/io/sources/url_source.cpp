#include "io/sources/url_source.h"

#include "base/text.h"
#include "io/damage.h"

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

  [[nodiscard]] const std::shared_ptr<UrlSystem>& urls() const { return system_; }

 private:
  std::shared_ptr<Reader> reader_;
  std::shared_ptr<UrlSystem> system_;
};

}  // namespace

SourcePtr url_source(const std::filesystem::path& url) {
  const std::shared_ptr<UrlSystem> system = url_system(url);
  return std::make_shared<UrlSource>(escaped(url.string()), system->open(url.native()), system);
}

std::shared_ptr<UrlSystem> url_system_of(std::span<const SourcePtr> inputs) {
  for (const SourcePtr& input : inputs) {
    if (const auto* url = dynamic_cast<const UrlSource*>(input.get())) return url->urls();
  }
  return nullptr;
}

}  // namespace ferry::detail
