#include "io/sources/layout_source.h"

#include <algorithm>
#include <cstring>
#include <mutex>

#include "io/buffer.h"
#include "io/damage.h"
#include "io/transfer/write_layout.h"
#include "kernels/crc32.h"

namespace ferry::detail {
namespace {

/// Returns the most demanding kind of access among the blobs.
Source::Access access_of(const Layout& layout) {
  Source::Access access = Source::Access::random;
  for (const Blob& blob : layout.blobs()) {
    if (blob.source) access = std::max(access, blob.source->access());
  }
  return access;
}

class LayoutSource final : public Source {
 public:
  LayoutSource(std::string name, Layout layout)
      : Source(std::move(name), layout.size(), access_of(layout)),
        layout_(std::move(layout)),
        blobs_(layout_.blobs()),
        checksums_(blobs_.size()) {}

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    require_within(*this, offset, out.size());
    {
      const std::scoped_lock lock(mutex_);
      if (!located_) locate(blobs_);
      located_ = true;
    }
    copy_parts(offset, out);
    fill_slots(offset, out);
  }

 private:
  void copy_parts(std::uint64_t at, std::span<std::byte> out) const {
    const auto& placements = layout_.placements();
    auto next = static_cast<std::size_t>(
        std::ranges::upper_bound(placements, at, {}, &Layout::Placement::offset) - placements.begin());
    const auto take = [&](std::uint64_t end) {
      const std::span<std::byte> part = out.first(std::min<std::uint64_t>(out.size(), end - at));
      out = out.subspan(part.size());
      at += part.size();
      return part;
    };
    for (; !out.empty(); ++next) {
      if (next > 0 && at < placements[next - 1].offset + blobs_[next - 1].size()) {
        const std::uint64_t within = at - placements[next - 1].offset;
        read_range(blobs_[next - 1], within, take(placements[next - 1].offset + blobs_[next - 1].size()));
      }
      if (out.empty()) return;
      const Layout::Placement stop =
          next < placements.size() ? placements[next] : Layout::Placement{size(), layout_.literals().size()};
      const char* literals = layout_.literals().data() + (stop.literals_before - (stop.offset - at));
      const std::span<std::byte> part = take(stop.offset);
      std::memcpy(part.data(), literals, part.size());
    }
  }

  void fill_slots(std::uint64_t offset, std::span<std::byte> out) const {
    const auto& slots = layout_.checksum_slots();
    auto slot = std::ranges::partition_point(
        slots, [&](const Layout::ChecksumSlot& earlier) { return earlier.offset + 4 <= offset; });
    for (; slot != slots.end() && slot->offset < offset + out.size(); ++slot) {
      const std::uint32_t crc = checksum(slot->blob);
      for (std::uint64_t at = std::max(slot->offset, offset);
           at < std::min(slot->offset + 4, offset + out.size()); ++at)
        out[at - offset] = static_cast<std::byte>(crc >> (8 * (at - slot->offset)));
    }
  }

  std::uint32_t checksum(std::size_t index) const {
    const Blob& blob = blobs_[index];
    if (blob.crc && !blob.filter) return *blob.crc;
    const std::scoped_lock lock(mutex_);
    std::optional<std::uint32_t>& known = checksums_[index];
    if (known) return *known;
    Buffer buffer;
    std::uint32_t crc = 0;
    for (std::uint64_t done = 0; done < blob.size(); done += kMiB) {
      const std::span<std::byte> block = buffer.get(std::min<std::uint64_t>(kMiB, blob.size() - done));
      read_range(blob, done, block);
      crc = crc32(crc, block);
    }
    return known.emplace(crc);
  }

  Layout layout_;
  mutable std::mutex mutex_;
  mutable bool located_ = false;
  mutable std::vector<Blob> blobs_;
  mutable std::vector<std::optional<std::uint32_t>> checksums_;
};

class MemorySink final : public Sink {
 public:
  explicit MemorySink(std::string& bytes) : bytes_(bytes) {}

  [[nodiscard]] bool sequential() const override { return false; }
  void reserve(std::uint64_t size) override { bytes_.resize(size); }
  void write(std::uint64_t offset, std::span<const std::byte> block) override {
    std::memcpy(bytes_.data() + offset, block.data(), block.size());
  }
  void commit() override {}

 private:
  std::string& bytes_;
};

}  // namespace

SourcePtr layout_source(std::string name, Layout layout) {
  if (layout.blobs().empty()) return memory_source(std::move(name), std::move(layout).take_literals());
  if (const Blob& first = layout.blobs().front(); first.source && !first.filter && first.framing == nullptr &&
                                                  first.stored_size == layout.size() &&
                                                  first.stored_size == first.source->size()) {
    return first.source;
  }
  return std::make_shared<LayoutSource>(std::move(name), std::move(layout));
}

std::string read_layout(std::string_view name, const Layout& layout) {
  std::string bytes;
  MemorySink sink(bytes);
  if (const std::optional<BlobDamage> damage = write_layout(layout, sink))
    fail_damaged(name, text("a file that it holds as bytes has wrong data: {}", damage->cause));
  return bytes;
}

}  // namespace ferry::detail
