// Within any range of the array, a box's elements are one range of the box's own row-major order. So each
// box needs one read per request, however the array is cut, and its rows are then copied to their places.
#include "io/sources/assembly.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <mutex>
#include <numeric>
#include <set>

#include "io/damage.h"
#include "io/transfer/read_blobs.h"

namespace ferry::detail {
namespace {

using Sizes = std::vector<std::int64_t>;

std::int64_t volume(const Sizes& sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), std::int64_t{1}, std::multiplies());
}

bool overlap(const ArrayBox& a, const ArrayBox& b) {
  for (std::size_t d = 0; d < a.sizes.size(); ++d) {
    if (a.offsets[d] + a.sizes[d] <= b.offsets[d] || b.offsets[d] + b.sizes[d] <= a.offsets[d]) return false;
  }
  return true;
}

class AssemblySource final : public Source {
 public:
  /// Bytes count as one more dimension, and the dimensions that no box cuts are merged with it.
  AssemblySource(std::string name, Sizes shape, std::size_t item_size, std::vector<ArrayBox> boxes)
      : Source(std::move(name), static_cast<std::uint64_t>(volume(shape)) * item_size),
        shape_(std::move(shape)) {
    auto inner = static_cast<std::int64_t>(item_size);
    const auto spans_last = [&](const ArrayBox& box) {
      return box.sizes[shape_.size() - 1] == shape_.back();
    };
    for (; shape_.size() > 1 && std::ranges::all_of(boxes, spans_last); shape_.pop_back())
      inner *= shape_.back();
    shape_.back() *= inner;
    for (ArrayBox& box : boxes) {
      for (Sizes* dims : {&box.offsets, &box.sizes}) {
        dims->resize(shape_.size());
        dims->back() *= inner;
      }
      parts_.emplace_back().box = std::move(box);
    }
  }

  [[nodiscard]] bool verifies() const override { return true; }

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    require_within(*this, offset, out.size());
    const auto begin = static_cast<std::int64_t>(offset);
    std::vector<std::byte> buffer;
    for (Part& part : parts_) {
      const std::int64_t first = count_before(part.box, begin);
      const std::int64_t last = count_before(part.box, begin + std::ssize(out));
      if (first == last) continue;
      prepare(part);
      const auto size = static_cast<std::size_t>(last - first);
      const std::int64_t start = position_of(part.box, first) - begin;
      if (position_of(part.box, last - 1) - begin - start == last - 1 - first) {
        read_range(part.box.values, static_cast<std::uint64_t>(first),
                   out.subspan(static_cast<std::size_t>(start), size));
        continue;
      }
      buffer.resize(size);
      read_range(part.box.values, static_cast<std::uint64_t>(first), buffer);
      const std::int64_t run = part.box.sizes.back();
      for (std::int64_t at = first, length = 0; at < last; at += length) {
        length = std::min(run - at % run, last - at);
        std::memcpy(out.data() + (position_of(part.box, at) - begin), buffer.data() + (at - first),
                    static_cast<std::size_t>(length));
      }
    }
  }

 private:
  struct Part {
    ArrayBox box;
    std::mutex mutex;
    bool ready = false;
  };

  /// Returns how many of the box's bytes precede `position` of the array.
  [[nodiscard]] std::int64_t count_before(const ArrayBox& box, std::int64_t position) const {
    std::int64_t count = 0;
    std::int64_t array_stride = volume(shape_);
    std::int64_t box_stride = volume(box.sizes);
    for (std::size_t d = 0; d < shape_.size(); ++d) {
      array_stride /= shape_[d];
      box_stride /= box.sizes[d];
      const std::int64_t within = position / array_stride - box.offsets[d];
      count += std::clamp<std::int64_t>(within, 0, box.sizes[d]) * box_stride;
      if (within < 0 || within >= box.sizes[d]) break;
      position %= array_stride;
    }
    return count;
  }

  /// Returns where the box's byte `index` lies in the array.
  [[nodiscard]] std::int64_t position_of(const ArrayBox& box, std::int64_t index) const {
    std::int64_t position = 0;
    std::int64_t stride = 1;
    for (std::size_t d = shape_.size(); d-- > 0; stride *= shape_[d]) {
      position += (box.offsets[d] + index % box.sizes[d]) * stride;
      index /= box.sizes[d];
    }
    return position;
  }

  void prepare(Part& part) const {
    const std::scoped_lock lock(part.mutex);
    if (part.ready) return;
    ArrayBox& box = part.box;
    for (const BlobDamage& damage :
         box.whole.crc ? read_blobs({&box.whole, 1}, {}) : std::vector<BlobDamage>()) {
      throw BlobError(name(), "in " + box.whole.source->name() + ", " + damage.cause);
    }
    locate({&box.values, 1});
    part.ready = true;
  }

  Sizes shape_;
  mutable std::deque<Part> parts_;
};

}  // namespace

bool tiles(const Sizes& shape, const std::vector<ArrayBox>& boxes) {
  std::int64_t uncovered = volume(shape);
  std::vector<std::set<std::int64_t>> cuts(shape.size());
  std::vector<const ArrayBox*> sorted;
  for (const ArrayBox& box : boxes) {
    if (box.offsets.size() != shape.size() || box.sizes.size() != shape.size()) return false;
    for (std::size_t d = 0; d < shape.size(); ++d) {
      if (box.offsets[d] > shape[d] || box.sizes[d] > shape[d] - box.offsets[d]) return false;
      cuts[d].insert(box.offsets[d]);
    }
    if ((uncovered -= volume(box.sizes)) < 0) return false;
    sorted.push_back(&box);
  }
  if (uncovered != 0 || shape.empty()) return uncovered == 0;
  // Along the most finely cut dimension, each box has few neighbours to be compared with.
  const auto d = static_cast<std::size_t>(std::ranges::max_element(cuts, {}, &std::set<std::int64_t>::size) -
                                          cuts.begin());
  std::ranges::sort(sorted, {}, [d](const ArrayBox* box) { return box->offsets[d]; });
  for (auto a = sorted.begin(); a != sorted.end(); ++a) {
    for (auto b = a + 1; b != sorted.end() && (*b)->offsets[d] < (*a)->offsets[d] + (*a)->sizes[d]; ++b) {
      if (overlap(**a, **b)) return false;
    }
  }
  return true;
}

SourcePtr assembly_source(std::string name, Sizes shape, std::size_t item_size, std::vector<ArrayBox> boxes) {
  return std::make_shared<AssemblySource>(std::move(name), std::move(shape), item_size, std::move(boxes));
}

}  // namespace ferry::detail
