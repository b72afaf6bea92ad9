#include "io/source.h"

#include <cstring>

#include "io/damage.h"

namespace ferry::detail {
namespace {

class MemorySource final : public Source {
 public:
  MemorySource(std::string name, std::span<const std::byte> bytes, std::shared_ptr<const void> owner)
      : Source(std::move(name), bytes.size()), bytes_(bytes.data()), owner_(std::move(owner)) {}

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    require_within(*this, offset, out.size());
    if (!out.empty()) std::memcpy(out.data(), bytes_ + offset, out.size());
  }

  [[nodiscard]] const std::byte* memory() const override { return bytes_; }

 private:
  const std::byte* bytes_;
  std::shared_ptr<const void> owner_;
};

class SliceSource final : public Source {
 public:
  SliceSource(SourcePtr parent, std::uint64_t offset, std::uint64_t size, std::string name)
      : Source(std::move(name), size, parent->access()), parent_(std::move(parent)), start_(offset) {}

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    require_within(*this, offset, out.size());
    parent_->read(start_ + offset, out);
  }

  [[nodiscard]] const std::byte* memory() const override {
    const std::byte* whole = parent_->memory();
    return whole != nullptr ? whole + start_ : nullptr;
  }

  [[nodiscard]] std::shared_ptr<const os::File> file() const override {
    return start_ == 0 ? parent_->file() : nullptr;
  }

 private:
  SourcePtr parent_;
  std::uint64_t start_;
};

}  // namespace

SourcePtr memory_source(std::string name, std::span<const std::byte> bytes,
                        std::shared_ptr<const void> owner) {
  return std::make_shared<MemorySource>(std::move(name), bytes, std::move(owner));
}

SourcePtr memory_source(std::string name, std::string bytes) {
  const auto owner = std::make_shared<const std::string>(std::move(bytes));
  return memory_source(std::move(name), std::as_bytes(std::span(*owner)), owner);
}

SourcePtr slice_source(SourcePtr parent, std::uint64_t offset, std::uint64_t size, std::string name) {
  if (name.empty()) name = parent->name();
  return std::make_shared<SliceSource>(std::move(parent), offset, size, std::move(name));
}

std::string read_string(const Source& source, std::uint64_t offset, std::size_t size) {
  require_within(source, offset, size);  // A damaged file must not cause a huge allocation.
  std::string bytes(size, '\0');
  source.read(offset, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

}  // namespace ferry::detail
