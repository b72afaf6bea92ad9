#include "io/sources/inflate.h"

#include <zlib.h>

#include <algorithm>
#include <mutex>
#include <new>

#include "base/text.h"
#include "io/damage.h"
#include "io/sources/spool.h"
#include "io/transfer/read_plan.h"

namespace ferry::detail {
namespace {

/// zlib counts in 32 bits, so it is given less than that at a time.
constexpr std::size_t kMaxBytesPerCall = 1024 * kMiB;

/// Makes one pass over a located deflate stream that should hold `size` bytes.
class Decoder {
 public:
  Decoder(const Blob& compressed, std::uint64_t size) : compressed_(compressed), size_(size) {
    if (inflateInit2(&stream_, -MAX_WBITS) != Z_OK) throw std::bad_alloc();
  }
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;
  ~Decoder() { inflateEnd(&stream_); }

  [[nodiscard]] std::uint64_t position() const { return produced_; }

  void read(std::span<std::byte> out) {
    while (!out.empty()) {
      if (ended_) reject(text("holds {}, not the recorded {}", counted(produced_, "byte"), size_));
      out = out.subspan(step(out));
    }
  }

  void skip_to(std::uint64_t offset) {
    Buffer unwanted;
    while (produced_ < offset) read(unwanted.get(std::min<std::uint64_t>(offset - produced_, 64 * kKiB)));
  }

  void expect_end() {
    std::byte extra{};
    while (!ended_) {
      if (step({&extra, 1}) != 0) reject(text("holds more than the recorded {}", counted(size_, "byte")));
    }
  }

 private:
  std::size_t step(std::span<std::byte> out) {
    if (stream_.avail_in == 0) refill();
    const auto room = static_cast<uInt>(std::min(out.size(), kMaxBytesPerCall));
    stream_.next_out = reinterpret_cast<Bytef*>(out.data());
    stream_.avail_out = room;
    const int status = inflate(&stream_, Z_NO_FLUSH);
    if (status == Z_MEM_ERROR) throw std::bad_alloc();
    if (status == Z_BUF_ERROR) reject("stops before its end");
    ended_ = status == Z_STREAM_END;
    if (status != Z_OK && !ended_) {
      reject(text("is invalid ({})", stream_.msg != nullptr ? stream_.msg : zError(status)));
    }
    produced_ += room - stream_.avail_out;
    return room - stream_.avail_out;
  }

  void refill() {
    const std::uint64_t left = compressed_.size() - consumed_;
    if (left == 0) return;
    const auto input = input_.get(std::min<std::uint64_t>(left, read_costs(*compressed_.source).request));
    read_range(compressed_, consumed_, input);
    consumed_ += input.size();
    stream_.next_in = reinterpret_cast<Bytef*>(input.data());
    stream_.avail_in = static_cast<uInt>(input.size());
  }

  [[noreturn]] void reject(std::string_view problem) const {
    throw BlobError(compressed_.source->name(), text("its compressed data {}", problem));
  }

  const Blob& compressed_;
  std::uint64_t size_;
  z_stream stream_{};
  Buffer input_;
  std::uint64_t consumed_ = 0;
  std::uint64_t produced_ = 0;
  bool ended_ = false;
};

class InflateSource final : public Source {
 public:
  InflateSource(Blob compressed, std::uint64_t size)
      : Source(compressed.source->name(), size, Access::sequential), compressed_(std::move(compressed)) {}

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    require_within(*this, offset, out.size());
    if (out.empty() && size() != 0) return;
    const std::scoped_lock lock(mutex_);
    if (compressed_.framing != nullptr) locate({&compressed_, 1});
    // The decoder is taken out while in use, so that a failure leaves no half-broken decoder behind.
    std::unique_ptr<Decoder> decoder = std::move(decoder_);
    if (!decoder || decoder->position() > offset) decoder = std::make_unique<Decoder>(compressed_, size());
    decoder->skip_to(offset);
    decoder->read(out);
    if (decoder->position() == size()) {
      decoder->expect_end();
    } else {
      decoder_ = std::move(decoder);
    }
  }

 private:
  mutable std::mutex mutex_;
  mutable Blob compressed_;
  mutable std::unique_ptr<Decoder> decoder_;
};

}  // namespace

SourcePtr inflate_source(Blob compressed, std::uint64_t size) {
  if (!compressed.source) compressed.source = memory_source("the checkpoint", std::string());
  return limit_rewinds(std::make_shared<InflateSource>(std::move(compressed), size));
}

}  // namespace ferry::detail
