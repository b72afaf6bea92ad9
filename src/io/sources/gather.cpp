// Any range of the row-major output consists of a few rectangular parts ("boxes") of the view. Within a box,
// the axes that leave only small gaps in the input form a chunk, which one request reads, and the other axes
// repeat that chunk. A box is halved until its chunks fit side by side in a buffer. A strided copy then moves
// the items from the buffer to their places. An accelerator arranges a box itself, so only its items cross
// the bus.
#include "io/sources/gather.h"

#include <algorithm>
#include <cstring>
#include <mutex>

#include "io/damage.h"
#include "io/sources/device_source.h"
#include "io/sources/rereading.h"
#include "io/sources/spool.h"
#include "io/transfer/read_plan.h"
#include "kernels/strided.h"

namespace ferry::detail {
namespace {

/// A GatherPiece without its axes of length 1, and with neighbouring axes merged where possible.
struct View {
  std::uint64_t out_offset;
  std::uint64_t out_size;
  std::uint64_t in_offset;
  std::size_t item_size;
  std::vector<Axis> axes;
};

View simplify(const GatherPiece& piece) {
  View view{piece.out_offset, piece.item_size, piece.in_offset, piece.item_size, {}};
  for (std::size_t i = piece.shape.size(); i-- > 0;) {
    const auto count = static_cast<std::uint64_t>(piece.shape[i]);
    const std::uint64_t step = static_cast<std::uint64_t>(piece.strides[i]) * piece.item_size;
    if (count == 1) continue;
    if (!view.axes.empty() && step == view.axes.back().count * view.axes.back().in_step) {
      view.axes.back().count *= count;
    } else {
      view.axes.push_back({count, step, view.out_size});
    }
    view.out_size *= count;
  }
  std::reverse(view.axes.begin(), view.axes.end());
  return view;
}

bool is_contiguous(std::span<const Axis> axes, std::size_t item_size) {
  return axes.empty() || (axes.size() == 1 && axes[0].in_step == item_size && axes[0].out_step == item_size);
}

class ViewReader {
 public:
  ViewReader(const Blob& input, const View& view)
      : input_(input),
        view_(view),
        device_(input.filter ? nullptr : dynamic_cast<const DeviceSource*>(input.source.get())),
        gap_(read_costs(*input.source).gap),
        capacity_(std::max(kMiB, read_costs(*input.source).request)) {}

  /// Reads any range of the view's bytes.
  void read(std::uint64_t offset, std::span<std::byte> out) {
    if (is_contiguous(view_.axes, view_.item_size)) {
      read_range(input_, view_.in_offset + offset, out);
      return;
    }
    while (!out.empty()) {
      const bool whole_items = offset % view_.item_size == 0 && out.size() >= view_.item_size;
      const std::size_t size = whole_items ? read_largest_box(offset, out) : read_part_of_item(offset, out);
      offset += size;
      out = out.subspan(size);
    }
  }

 private:
  [[nodiscard]] std::uint64_t input_offset(std::uint64_t offset) const {
    std::uint64_t at = view_.in_offset;
    for (const Axis& axis : view_.axes) at += offset / axis.out_step % axis.count * axis.in_step;
    return at;
  }

  std::size_t read_part_of_item(std::uint64_t offset, std::span<std::byte> out) {
    const std::size_t skip = offset % view_.item_size;
    const std::size_t size = std::min(out.size(), view_.item_size - skip);
    read_range(input_, input_offset(offset) + skip, out.first(size));
    return size;
  }

  std::size_t read_largest_box(std::uint64_t offset, std::span<std::byte> out) {
    if (device_ != nullptr) out = out.first(std::min(out.size(), DeviceSource::kBufferSize));
    const auto outer = std::find_if(view_.axes.begin(), view_.axes.end(), [&](const Axis& axis) {
      return offset % axis.out_step == 0 && axis.out_step <= out.size();
    });
    std::vector<Axis> box(outer, view_.axes.end());
    const std::uint64_t count =
        std::min(outer->count - offset / outer->out_step % outer->count, out.size() / outer->out_step);
    box.front().count = count;
    out = out.first(count * outer->out_step);
    const std::uint64_t at = input_offset(offset);
    if (device_ == nullptr || !device_->read_view(input_.offset + at, box, view_.item_size, out))
      read_box(at, out.data(), std::move(box));
    return out.size();
  }

  void read_box(std::uint64_t at, std::byte* out, std::vector<Axis> axes) {
    std::erase_if(axes, [](const Axis& axis) { return axis.count == 1; });
    if (is_contiguous(axes, view_.item_size)) {
      read_range(input_, at, {out, (axes.empty() ? 1 : axes[0].count) * view_.item_size});
    } else if (const std::byte* memory = input_.filter ? nullptr : input_.source->memory()) {
      strided_copy(memory + input_.offset + at, out, std::move(axes), view_.item_size);
    } else if (!read_packed(at, out, axes)) {
      Axis& widest = *std::max_element(axes.begin(), axes.end(),
                                       [](const Axis& a, const Axis& b) { return a.in_step < b.in_step; });
      const std::uint64_t count = widest.count;
      const std::uint64_t half = widest.count = count / 2;
      read_box(at, out, axes);
      widest.count = count - half;
      read_box(at + half * widest.in_step, out + half * widest.out_step, axes);
    }
  }

  /// Reads a box through the buffer. Returns false if its chunks do not fit there.
  bool read_packed(std::uint64_t at, std::byte* out, std::vector<Axis> axes) {
    std::vector<Axis*> by_step;
    by_step.reserve(axes.size());
    for (Axis& axis : axes) by_step.push_back(&axis);
    std::sort(by_step.begin(), by_step.end(), [](Axis* a, Axis* b) { return a->in_step < b->in_step; });

    std::uint64_t chunk = view_.item_size;
    std::uint64_t packed = chunk;
    std::vector<Axis> repeats;  // These lead from the input to the buffer, innermost first.
    for (Axis* axis : by_step) {
      if (repeats.empty() && axis->in_step <= chunk + gap_) {
        packed = chunk += (axis->count - 1) * axis->in_step;
      } else {
        repeats.push_back({axis->count, axis->in_step, packed});
        axis->in_step = packed;
        packed *= axis->count;
      }
      if (packed > capacity_) return false;
    }
    std::byte* buffer = buffer_.get(packed).data();
    read_chunks(at, {buffer, chunk}, repeats);
    strided_copy(buffer, out, std::move(axes), view_.item_size);
    return true;
  }

  void read_chunks(std::uint64_t at, std::span<std::byte> first, std::span<const Axis> repeats) const {
    if (repeats.empty()) {
      read_range(input_, at, first);
      return;
    }
    const Axis& outer = repeats.back();
    for (std::uint64_t i = 0; i < outer.count; ++i) {
      read_chunks(at + i * outer.in_step, {first.data() + i * outer.out_step, first.size()},
                  repeats.first(repeats.size() - 1));
    }
  }

  const Blob& input_;
  const View& view_;
  const DeviceSource* device_;
  std::size_t gap_;
  std::size_t capacity_;
  Buffer buffer_;
};

class GatherSource final : public Source {
 public:
  GatherSource(Blob input, std::vector<View> views, std::uint64_t size, Access access)
      : Source(input.source->name(), size, access), input_(std::move(input)), views_(std::move(views)) {}

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    require_within(*this, offset, out.size());
    const std::uint64_t end = offset + out.size();
    auto view = std::partition_point(views_.begin(), views_.end(),
                                     [&](const View& v) { return v.out_offset + v.out_size <= offset; });
    while (offset < end) {
      const bool inside = view != views_.end() && view->out_offset <= offset;
      const std::uint64_t boundary =
          view == views_.end() ? end : view->out_offset + (inside ? view->out_size : 0);
      const std::span<std::byte> part = out.first(std::min(boundary, end) - offset);
      if (inside) {
        ViewReader(located_input(), *view).read(offset - view->out_offset, part);
        ++view;
      } else {
        std::memset(part.data(), 0, part.size());
      }
      offset += part.size();
      out = out.subspan(part.size());
    }
  }

 private:
  const Blob& located_input() const {
    const std::scoped_lock lock(mutex_);
    if (input_.framing != nullptr) locate({&input_, 1});
    return input_;
  }

  mutable std::mutex mutex_;
  mutable Blob input_;
  std::vector<View> views_;
};

}  // namespace

SourcePtr gather_source(Blob input, const std::vector<GatherPiece>& pieces, std::uint64_t size) {
  input.source = input.source ? limit_rewinds(input.source) : memory_source("the checkpoint", std::string());
  Source::Access access = input.source->access();
  std::vector<View> views;
  for (const GatherPiece& piece : pieces) {
    View view = simplify(piece);
    if (view.out_size == 0) continue;
    // A request for a few rows of a transpose visits every row of the input, however few it asks for.
    if (access == Source::Access::random && view.axes.size() > 1) access = Source::Access::bulk;
    if (view.axes.size() > 1) expect_rereading(input);
    views.push_back(std::move(view));
  }
  return std::make_shared<GatherSource>(std::move(input), std::move(views), size, access);
}

}  // namespace ferry::detail
