#include "io/sources/latin1.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "io/damage.h"
#include "io/transfer/read_plan.h"

namespace ferry::detail {
namespace {

constexpr std::uint64_t kChunkBytes = 64 * kKiB;

using Chunk = std::span<const std::uint8_t>;

// Weights are as good as random bytes, so none of these loops branches on them. `previous` is the byte before
// the chunk, and `out` has room for twice the chunk.

struct Encoding {
  static std::uint64_t measure(const Source& /*input*/, std::uint8_t /*previous*/, Chunk chunk) {
    std::uint32_t wide = 0;
    for (const std::uint8_t byte : chunk) wide += static_cast<std::uint32_t>(byte >> 7U);
    return chunk.size() + wide;
  }

  static void convert(std::uint8_t /*previous*/, Chunk chunk, std::uint8_t* out) {
    for (const unsigned byte : chunk) {
      const unsigned wide = byte >> 7U;
      out[0] = static_cast<std::uint8_t>(byte ^ ((byte ^ (0xC0U | byte >> 6U)) & (0U - wide)));
      out[1] = static_cast<std::uint8_t>(byte & 0xBFU);
      out += 1 + wide;
    }
  }
};

/// A code point of two bytes belongs to the chunk that has its second.
struct Decoding {
  static unsigned leads(unsigned byte) { return static_cast<unsigned>((byte & 0xFEU) == 0xC2U); }
  static unsigned is_wrong(unsigned previous, unsigned byte) {
    return (leads(previous) ^ static_cast<unsigned>((byte & 0xC0U) == 0x80U)) |
           (static_cast<unsigned>(byte >= 0xC0U) ^ leads(byte));
  }

  static std::uint64_t measure(const Source& input, std::uint8_t previous, Chunk chunk) {
    std::uint32_t wide = leads(chunk[0]);
    unsigned wrong = is_wrong(previous, chunk[0]);
    for (std::size_t i = 1; i < chunk.size(); ++i) {
      wide += leads(chunk[i]);
      wrong |= is_wrong(chunk[i - 1], chunk[i]);
    }
    if (wrong != 0) fail_damaged(input.name(), "its pickle has bytes that are not encoded as Python does it");
    return chunk.size() - wide;
  }

  static void convert(std::uint8_t previous, Chunk chunk, std::uint8_t* out) {
    for (const std::uint8_t byte : chunk) {
      *out = static_cast<std::uint8_t>(byte | (previous & leads(previous)) << 6U);
      out += 1 - leads(byte);
      previous = byte;
    }
  }
};

/// Calls `use(previous, chunk)` for one chunk of `input`.
template <typename Use>
auto with_chunk(const Source& input, std::size_t index, Buffer& buffer, Use use) {
  const std::uint64_t start = index * kChunkBytes;
  const std::size_t before = index == 0 ? 0 : 1;
  const auto bytes =
      fetch(input, start - before, before + std::min(kChunkBytes, input.size() - start), buffer);
  const Chunk chunk(reinterpret_cast<const std::uint8_t*>(bytes.data()), bytes.size());
  return use(index == 0 ? std::uint8_t{0} : chunk[0], chunk.subspan(before));
}

template <typename Codec>
class RecodedSource final : public Source {
 public:
  /// `starts` has the offset of each chunk's output, and then the whole size.
  RecodedSource(SourcePtr input, std::vector<std::uint64_t> starts)
      : Source(input->name(), starts.back(), input->access()),
        input_(std::move(input)),
        starts_(std::move(starts)) {}

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    require_within(*this, offset, out.size());
    Buffer buffer;
    std::vector<std::uint8_t> converted(2 * std::min(kChunkBytes, input_->size()));
    auto index = static_cast<std::size_t>(std::ranges::upper_bound(starts_, offset) - starts_.begin()) - 1;
    for (; !out.empty(); ++index) {
      with_chunk(*input_, index, buffer, [&](std::uint8_t previous, Chunk chunk) {
        Codec::convert(previous, chunk, converted.data());
      });
      const std::size_t count = std::min<std::uint64_t>(out.size(), starts_[index + 1] - offset);
      std::memcpy(out.data(), converted.data() + (offset - starts_[index]), count);
      out = out.subspan(count);
      offset += count;
    }
  }

  [[nodiscard]] const SourcePtr& input() const { return input_; }

 private:
  SourcePtr input_;
  std::vector<std::uint64_t> starts_;
};

template <typename Codec>
SourcePtr recode(SourcePtr input) {
  std::vector<std::uint64_t> starts{0};
  Buffer buffer;
  for (std::size_t index = 0; index * kChunkBytes < input->size(); ++index) {
    starts.push_back(starts.back() +
                     with_chunk(*input, index, buffer, [&](std::uint8_t previous, Chunk chunk) {
                       return Codec::measure(*input, previous, chunk);
                     }));
  }
  if (starts.back() == input->size() && std::is_same_v<Codec, Encoding>) return input;  // It is all ASCII.
  return std::make_shared<RecodedSource<Codec>>(std::move(input), std::move(starts));
}

}  // namespace

SourcePtr bytes_as_text(SourcePtr bytes) {
  const auto* decoded = dynamic_cast<const RecodedSource<Decoding>*>(bytes.get());
  return decoded != nullptr ? decoded->input() : recode<Encoding>(std::move(bytes));
}

SourcePtr text_as_bytes(SourcePtr utf8) { return recode<Decoding>(std::move(utf8)); }

}  // namespace ferry::detail
