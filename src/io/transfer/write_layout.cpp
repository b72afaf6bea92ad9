// The output is cut into aligned blocks, which a few workers claim in order. Each block goes through three
// steps:
//
//   fill    In parallel: copy the literals, and read the blobs' pieces with their checksums.
//   verify  One block at a time, in order: combine the checksums of the pieces, compare them and fill in the
//           checksum slots. A slot follows its blob, so its value is known by then.
//   write   In parallel again, unless the sink is sequential.
//
// A filter's unit or a checksum slot may straddle two blocks. It belongs to the block that has its first
// byte, which produces all of it and hands the overhang to the next block in the verify step.
#include "io/transfer/write_layout.h"

#include <algorithm>
#include <cstring>
#include <unordered_set>

#include "io/damage.h"
#include "io/memory/pages.h"
#include "io/transfer/locate.h"
#include "io/transfer/pieces.h"
#include "kernels/crc32.h"

namespace ferry::detail {
namespace {

constexpr std::size_t kBlockSize = 4 * kMiB;

/// This does not depend on the number of cores, since workers spend much of their time waiting for the disk.
constexpr std::size_t kWorkers = 4;

/// Stops the workers at the first damaged blob.
struct DamageFound : std::exception {
  explicit DamageFound(BlobDamage found) : damage(std::move(found)) {}
  BlobDamage damage;
};

/// A worker's current block. Its memory is reused for the next.
struct Block {
  /// Faulting in fresh pages would take longer than writing a small file, so that uses the heap.
  explicit Block(std::size_t capacity) {
    const std::size_t size = round_up(capacity, kSinkAlignment) + kSinkAlignment;
    memory =
        capacity >= kHugePage ? pages.emplace(size).data() : heap.get_aligned(size, kSinkAlignment).data();
  }

  [[nodiscard]] std::byte* at(std::uint64_t offset) const { return memory + (offset - begin); }

  std::optional<Pages> pages;
  Buffer heap;
  std::byte* memory = nullptr;
  Buffer buffer;
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
  std::uint64_t overhang_end = 0;
  std::vector<Piece> pieces;
  std::vector<WantedRange> unordered;  ///< These may be read at any time.
  std::vector<WantedRange> ordered;    ///< These continue a sequential source, so earlier blocks go first.
};

struct BlobState {
  bool has_slot = false;
  bool follows_another = false;  ///< An earlier blob has the same sequential source.
  std::uint32_t stored_crc = 0;
  std::uint32_t out_crc = 0;
  std::uint64_t checksummed = 0;  ///< The number of stored bytes that the checksums cover so far.
};

bool is_sequential(const Blob& blob) {
  return blob.source && blob.source->access() == Source::Access::sequential;
}

class LayoutWriter {
 public:
  LayoutWriter(const Layout& layout, std::vector<std::uint64_t> offsets, Sink& sink, const Progress& progress)
      : layout_(layout),
        offsets_(std::move(offsets)),
        sink_(sink),
        workers_(progress, layout.size()),
        states_(layout.blobs().size()) {
    for (const Layout::ChecksumSlot& slot : layout.checksum_slots()) states_[slot.blob].has_slot = true;
    std::unordered_set<const Source*> started;
    for (std::size_t i = 0; i < states_.size(); ++i) {
      const Blob& blob = layout.blobs()[i];
      states_[i].follows_another = is_sequential(blob) && !started.insert(blob.source.get()).second;
    }
  }

  void run() {
    const std::size_t blocks = round_up(layout_.size(), kBlockSize) / kBlockSize;
    workers_.run(std::min(blocks, kWorkers), [&] {
      Block block(std::min<std::uint64_t>(kBlockSize, layout_.size()));
      for (std::size_t index = workers_.claim(); index < blocks; index = workers_.claim())
        process(index, block);
    });
  }

 private:
  void process(std::size_t index, Block& block) {
    lay_out(index, block);
    read(block.unordered, block);
    workers_.await_turn(index);
    read(block.ordered, block);
    verify(block);
    const bool in_order = sink_.sequential();
    if (!in_order) workers_.end_turn();
    sink_.write(block.begin, {block.memory, block.end - block.begin});
    if (in_order) workers_.end_turn();
    workers_.advance(block.end - block.begin);
  }

  /// Copies the block's literals and lists its pieces.
  void lay_out(std::size_t index, Block& block) const {
    block.begin = index * kBlockSize;
    block.overhang_end = block.end = std::min<std::uint64_t>(block.begin + kBlockSize, layout_.size());
    block.pieces.clear();
    block.unordered.clear();
    block.ordered.clear();

    const auto& placements = layout_.placements();
    const auto after = std::partition_point(placements.begin(), placements.end(),
                                            [&](const auto& placed) { return placed.offset <= block.begin; });
    auto next = static_cast<std::size_t>(after - placements.begin());
    std::uint64_t at = next == 0 ? block.begin : add_piece(next - 1, block);
    for (; at < block.end; ++next) {
      // This copies the literals up to the next blob, or up to the end of the file.
      const Layout::Placement stop = next < placements.size()
                                         ? placements[next]
                                         : Layout::Placement{layout_.size(), layout_.literals().size()};
      std::memcpy(block.at(at), layout_.literals().data() + (stop.literals_before - (stop.offset - at)),
                  std::min(stop.offset, block.end) - at);
      at = stop.offset < block.end ? add_piece(next, block) : block.end;
    }
  }

  /// Adds the units of a blob that start in the block. Returns where the block goes on after that blob.
  std::uint64_t add_piece(std::size_t index, Block& block) const {
    const Blob& blob = layout_.blobs()[index];
    const std::uint64_t start = layout_.placements()[index].offset;
    const std::uint64_t stop = std::max(start + blob.size(), block.begin);
    const std::size_t in_unit = blob.filter ? blob.filter->in_unit() : 1;
    const std::size_t out_unit = blob.filter ? blob.filter->out_unit() : 1;
    const auto units_before = [&](std::uint64_t offset) {
      return round_up(std::clamp(offset, start, start + blob.size()) - start, out_unit) / out_unit;
    };
    const std::uint64_t first = units_before(block.begin);
    const std::uint64_t last = units_before(block.end);
    if (first == last) return stop;

    const std::uint64_t size = (last - first) * in_unit;
    const bool ordered = is_sequential(blob) && (first != 0 || states_[index].follows_another);
    (ordered ? block.ordered : block.unordered)
        .push_back({blob.source.get(), offsets_[index] + first * in_unit, size, block.pieces.size()});
    block.pieces.push_back({.blob = index,
                            .stored_size = size,
                            .filter = blob.filter.get(),
                            .out = block.at(start + first * out_unit),
                            .checksum_stored = blob.crc.has_value(),
                            .checksum_out = states_[index].has_slot});
    block.overhang_end = std::max(block.overhang_end, start + last * out_unit);
    return stop;
  }

  void read(std::span<WantedRange> ranges, Block& block) {
    const PieceHooks hooks{.advance = [&](std::uint64_t) { workers_.advance(0); }};
    for (const Run& run : merge_ranges(ranges)) read_pieces(run, block.pieces, block.buffer, hooks);
  }

  void verify(Block& block) {
    for (const Piece& piece : block.pieces) add_checksums(piece);
    const auto& slots = layout_.checksum_slots();
    for (; next_slot_ < slots.size() && slots[next_slot_].offset < block.end; ++next_slot_) {
      const Layout::ChecksumSlot& slot = slots[next_slot_];
      for (unsigned i = 0; i < 4; ++i) {
        *block.at(slot.offset + i) = static_cast<std::byte>(states_[slot.blob].out_crc >> (8 * i));
      }
      block.overhang_end = std::max(block.overhang_end, slot.offset + 4);
    }
    std::copy(overhang_.begin(), overhang_.end(), block.at(block.begin));
    overhang_.assign(block.at(block.end), block.at(block.overhang_end));
  }

  void add_checksums(const Piece& piece) {
    if (piece.damage) throw DamageFound({piece.blob, *piece.damage});
    BlobState& state = states_[piece.blob];
    state.stored_crc = combine_crcs(state.stored_crc, piece.stored_crc, piece.stored_size);
    state.out_crc = piece.filter == nullptr
                        ? state.stored_crc
                        : combine_crcs(state.out_crc, piece.out_crc, piece.converted(piece.stored_size));
    state.checksummed += piece.stored_size;
    const Blob& blob = layout_.blobs()[piece.blob];
    if (state.checksummed < blob.stored_size) return;
    if (auto cause = checksum_mismatch(blob, state.stored_crc)) throw DamageFound({piece.blob, *cause});
  }

  const Layout& layout_;
  std::vector<std::uint64_t> offsets_;  ///< Where each blob's data starts in its source.
  Sink& sink_;
  WorkerGroup workers_;

  // Only the verify step changes these, so they need no lock.
  std::vector<BlobState> states_;
  std::size_t next_slot_ = 0;
  std::vector<std::byte> overhang_;
};

/// Empty blobs have no pieces, so the writer never meets them.
std::optional<BlobDamage> check_empty_blobs(std::span<const Blob> blobs) {
  for (std::size_t i = 0; i < blobs.size(); ++i) {
    if (blobs[i].stored_size != 0) continue;
    if (auto cause = checksum_mismatch(blobs[i], 0)) return BlobDamage{i, *cause};
  }
  return std::nullopt;
}

}  // namespace

std::optional<BlobDamage> write_layout(const Layout& layout, Sink& sink, const Progress& progress) {
  Locations found = find_data(layout.blobs(), progress, layout.size());
  if (!found.damage.empty()) return found.damage.front();
  if (auto damage = check_empty_blobs(layout.blobs())) return damage;
  sink.reserve(layout.size());
  try {
    LayoutWriter(layout, std::move(found.offsets), sink, progress).run();
  } catch (const DamageFound& stop) {
    return stop.damage;
  }
  return std::nullopt;
}

}  // namespace ferry::detail
