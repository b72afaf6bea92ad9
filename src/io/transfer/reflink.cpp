#include "io/transfer/reflink.h"

#include <algorithm>

#include "base/little_endian.h"
#include "io/buffer.h"
#include "io/transfer/locate.h"

namespace ferry::detail {
namespace {

/// Copying less than this is as quick as cloning it.
constexpr std::uint64_t kSmallestClone = 256 * kKiB;

/// Says that `size` cloned bytes lie at `offset` of what remains to be written.
struct Hole {
  std::uint64_t offset;
  std::uint64_t size;
  std::uint64_t size_before;  ///< The earlier holes have this many bytes.
};

/// Puts what remains to be written in its place among the cloned ranges.
class SinkWithHoles final : public Sink {
 public:
  SinkWithHoles(Sink& whole, std::span<const Hole> holes) : whole_(whole), holes_(holes) {}

  [[nodiscard]] bool sequential() const override { return false; }

  void write(std::uint64_t offset, std::span<const std::byte> block) override {
    auto next = std::ranges::upper_bound(holes_, offset, {}, &Hole::offset);
    for (; !block.empty(); ++next) {
      const std::uint64_t skipped = next == holes_.begin() ? 0 : next[-1].size_before + next[-1].size;
      const std::size_t size =
          next == holes_.end() ? block.size() : std::min<std::uint64_t>(block.size(), next->offset - offset);
      whole_.write(offset + skipped, block.first(size));
      offset += size;
      block = block.subspan(size);
      if (next == holes_.end()) break;
    }
  }

  void commit() override {}

 private:
  Sink& whole_;
  std::span<const Hole> holes_;
};

/// Clones what it can of a layout, and makes a layout of the rest.
class Cloner {
 public:
  Cloner(const Layout& whole, Sink& sink) : whole_(whole), sink_(sink) {}

  void run(const Progress& progress) {
    for (std::size_t i = 0; i < whole_.blobs().size(); ++i) {
      add_literals_up_to(whole_.placements()[i].offset);
      const Blob& blob = whole_.blobs()[i];
      const bool is_cloned = clone(blob);
      copied_as_.push_back(is_cloned ? std::nullopt : std::optional(rest.add_blob(blob)));
      originals.resize(rest.blobs().size(), i);
      position_ += blob.size();
      if (is_cloned && progress) progress(position_ - rest.size(), whole_.size());
    }
    add_literals_up_to(whole_.size());
  }

  Layout rest;
  std::vector<std::size_t>
      originals;  ///< This gives the blob of the whole that each blob of the rest is from.
  std::vector<Hole> holes;

 private:
  bool clone(Blob blob) {
    if (block_offset_for_cloning(blob) != position_ % kSinkAlignment) return false;
    locate({&blob, 1});
    const std::uint64_t head = round_up(position_, kSinkAlignment) - position_;
    const std::uint64_t middle = (blob.stored_size - head) / kSinkAlignment * kSinkAlignment;
    if (!sink_.clone(*blob.source->file(), blob.offset + head, position_ + head, middle)) return false;
    rest.add_blob({.source = blob.source, .offset = blob.offset, .stored_size = head});
    holes.push_back({rest.size(), middle, position_ + head - rest.size()});
    rest.add_blob({.source = blob.source,
                   .offset = blob.offset + head + middle,
                   .stored_size = blob.stored_size - head - middle});
    return true;
  }

  void add_literals_up_to(std::uint64_t end) {
    const auto take = [&](std::uint64_t size) {
      position_ += size;
      return whole_.literals().substr(std::exchange(literal_, literal_ + size), size);
    };
    const std::vector<Layout::ChecksumSlot>& slots = whole_.checksum_slots();
    for (; slot_ < slots.size() && slots[slot_].offset < end; ++slot_) {
      rest.add_bytes(take(slots[slot_].offset - position_));
      take(sizeof(std::uint32_t));
      if (const std::optional<std::size_t> copied = copied_as_[slots[slot_].blob]) {
        rest.add_checksum_of(*copied);
        continue;
      }
      std::string recorded;
      append_le<std::uint32_t>(recorded, whole_.blobs()[slots[slot_].blob].crc.value_or(0));
      rest.add_bytes(recorded);
    }
    rest.add_bytes(take(end - position_));
  }

  const Layout& whole_;
  Sink& sink_;
  std::vector<std::optional<std::size_t>> copied_as_;
  std::uint64_t position_ = 0;
  std::size_t literal_ = 0;
  std::size_t slot_ = 0;
};

}  // namespace

std::optional<std::uint64_t> block_offset_for_cloning(const Blob& blob) {
  if (blob.stored_size < kSmallestClone || blob.filter || !blob.crc || blob.source->file() == nullptr)
    return std::nullopt;
  const Locations found = find_data({&blob, 1});
  return found.damage.empty() ? std::optional(found.offsets.front() % kSinkAlignment) : std::nullopt;
}

std::optional<BlobDamage> write_layout_with_reflinks(const Layout& layout, Sink& sink,
                                                     const Progress& progress, std::uint64_t& cloned) {
  Cloner cloner(layout, sink);
  cloner.run(progress);
  cloned = layout.size() - cloner.rest.size();
  if (cloned == 0) return write_layout(layout, sink, progress);
  SinkWithHoles rest_sink(sink, cloner.holes);
  const auto report = [&](std::uint64_t done, std::uint64_t /*total*/) {
    progress(cloned + done, layout.size());
  };
  std::optional<BlobDamage> damage =
      write_layout(cloner.rest, rest_sink, progress ? Progress(report) : Progress());
  if (damage) damage->blob = cloner.originals[damage->blob];
  return damage;
}

}  // namespace ferry::detail
