#include "io/compression.h"

#include <zlib.h>

#include <algorithm>
#include <new>
#include <utility>

#include "base/fail.h"
#include "base/limits.h"
#include "io/memory/pages.h"
#include "io/sources/spool.h"
#include "io/transfer/read_plan.h"

namespace ferry::detail {
namespace {

/// zlib takes the wrapper as an addend of the window size.
constexpr int kGzipWrapper = 16;
constexpr int kEitherWrapper = 32;

/// Weights hardly shrink at any level, so the fastest is the best.
constexpr int kLevel = Z_BEST_SPEED;
constexpr int kMemoryLevel = 8;

class Decompressor {
 public:
  explicit Decompressor(const Source& source) : source_(source) {
    if (inflateInit2(&stream_, MAX_WBITS + kEitherWrapper) != Z_OK) throw std::bad_alloc();
  }
  Decompressor(const Decompressor&) = delete;
  Decompressor& operator=(const Decompressor&) = delete;
  ~Decompressor() { inflateEnd(&stream_); }

  /// Fills `out` as far as the data goes, and returns the number of bytes.
  std::size_t read(std::span<std::byte> out) {
    stream_.next_out = reinterpret_cast<Bytef*>(out.data());
    stream_.avail_out = static_cast<uInt>(out.size());
    while (stream_.avail_out > 0 && (in_stream_ || start_next_stream())) {
      refill();
      const int status = inflate(&stream_, Z_NO_FLUSH);
      if (status == Z_MEM_ERROR) throw std::bad_alloc();
      if (status == Z_BUF_ERROR) fail_truncated(source_.name(), "its compressed data stops before its end");
      if (status != Z_OK && status != Z_STREAM_END) {
        fail_damaged(source_.name(), text("its compressed data is invalid ({})",
                                          stream_.msg != nullptr ? stream_.msg : zError(status)));
      }
      in_stream_ = status == Z_OK;
    }
    return out.size() - stream_.avail_out;
  }

 private:
  void refill() {
    if (stream_.avail_in > 0 || consumed_ == source_.size()) return;
    const auto input =
        input_.get(std::min<std::uint64_t>(source_.size() - consumed_, read_costs(source_).request));
    source_.read(consumed_, input);
    consumed_ += input.size();
    stream_.next_in = reinterpret_cast<Bytef*>(input.data());
    stream_.avail_in = static_cast<uInt>(input.size());
  }

  /// A gzip file may be several streams in a row, and may be padded with zeros.
  bool start_next_stream() {
    for (refill(); stream_.avail_in > 0 && *stream_.next_in == 0; refill()) {
      ++stream_.next_in;
      --stream_.avail_in;
    }
    in_stream_ = stream_.avail_in > 0;
    if (in_stream_) inflateReset(&stream_);
    return in_stream_;
  }

  const Source& source_;
  z_stream stream_{};
  Buffer input_;
  std::uint64_t consumed_ = 0;
  bool in_stream_ = true;
};

class CompressingSink final : public Sink {
 public:
  CompressingSink(std::unique_ptr<Sink> output, Compression compression, std::uint64_t& size)
      : output_(std::move(output)), size_(size), block_(kBlockBytes) {
    const int window = MAX_WBITS + (compression == Compression::gzip ? kGzipWrapper : 0);
    if (deflateInit2(&stream_, kLevel, Z_DEFLATED, window, kMemoryLevel, Z_DEFAULT_STRATEGY) != Z_OK)
      throw std::bad_alloc();
    size_ = 0;
  }
  CompressingSink(const CompressingSink&) = delete;
  CompressingSink& operator=(const CompressingSink&) = delete;
  ~CompressingSink() override { deflateEnd(&stream_); }

  [[nodiscard]] bool sequential() const override { return true; }

  void write(std::uint64_t /*offset*/, std::span<const std::byte> block) override {
    // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): zlib only reads its input.
    stream_.next_in = reinterpret_cast<Bytef*>(const_cast<std::byte*>(block.data()));
    stream_.avail_in = static_cast<uInt>(block.size());
    while (stream_.avail_in > 0) step(Z_NO_FLUSH);
  }

  void commit() override {
    for (bool ended = false; !ended;) ended = step(Z_FINISH);
    output_->commit();
  }

 private:
  static constexpr std::size_t kBlockBytes = kMiB;

  /// Returns true once the stream has ended.
  bool step(int flush) {
    stream_.next_out = reinterpret_cast<Bytef*>(block_.data() + filled_);
    stream_.avail_out = static_cast<uInt>(kBlockBytes - filled_);
    const bool ended = deflate(&stream_, flush) == Z_STREAM_END;
    filled_ = kBlockBytes - stream_.avail_out;
    if (filled_ == kBlockBytes || (ended && filled_ > 0)) {
      output_->write(size_, {block_.data(), filled_});
      size_ += std::exchange(filled_, 0);
    }
    return ended;
  }

  std::unique_ptr<Sink> output_;
  std::uint64_t& size_;
  Pages block_;
  std::size_t filled_ = 0;
  z_stream stream_{};
};

}  // namespace

Compression compression_of(std::string_view head) {
  if (head.starts_with("\x1f\x8b\x08")) return Compression::gzip;
  // A zlib header has one of four second bytes. With the caret, it could also be the start of a text file.
  const bool is_text = head.starts_with("x^") && is_utf8(head.substr(0, 64));
  const bool is_zlib = head.size() > 2 && head[0] == 'x' &&
                       std::string_view("\x01^\x9c\xda").find(head[1]) != std::string_view::npos;
  return is_zlib && !is_text ? Compression::zlib : Compression::none;
}

SourcePtr decompress(const Source& source, const std::function<void(std::string_view)>& check_start) {
  Decompressor decompressor(source);
  std::uint64_t size = 0;
  return spool(source.name(), [&](std::span<std::byte> out) {
    const std::size_t count = decompressor.read(out);
    if (size == 0) check_start({reinterpret_cast<const char*>(out.data()), count});
    if ((size += count) > kMaxInflatedBytes)
      fail_limit(source.name(), text("it would inflate to more than {}", human_size(kMaxInflatedBytes)));
    return count;
  });
}

std::unique_ptr<Sink> compressing_sink(std::unique_ptr<Sink> output, Compression compression,
                                       std::uint64_t& size) {
  return std::make_unique<CompressingSink>(std::move(output), compression, size);
}

}  // namespace ferry::detail
