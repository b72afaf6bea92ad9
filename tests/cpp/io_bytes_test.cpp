// Checksums, filters, and the sources that compute their bytes.
#include <array>
#include <bit>

#include "io/filters.h"
#include "io/sources/gather.h"
#include "io/sources/inflate.h"
#include "io_support.h"
#include "kernels/casts.h"
#include "kernels/crc32.h"
#include "kernels/crc32_kernels.h"

namespace ferry::detail::io_test {
namespace {

using namespace std::string_literals;

TEST(Crc32, EveryKernelAgreesWithZlib) {
  std::string bytes = noise(100'000);
  for (const CrcKernel& kernel : crc_kernels()) {
    for (std::size_t size = 0; size < 99'000; size += size < 600 ? 1 : 9973) {
      const std::size_t start = size % 61;
      EXPECT_EQ(kernel.update(zlib_crc(bytes.substr(0, start)), writable(bytes).subspan(start, size)),
                zlib_crc(bytes.substr(0, start + size)))
          << kernel.name << " on " << size;
    }
    EXPECT_EQ(kernel.update(7, {}), 7U);
  }
}

TEST(Crc32, TheChecksumsOfTwoPartsCombineToThatOfTheWhole) {
  const std::string bytes = noise(5000);
  for (const std::size_t cut : {0U, 1U, 903U, 4999U, 5000U}) {
    EXPECT_EQ(combine_crcs(zlib_crc(bytes.substr(0, cut)), zlib_crc(bytes.substr(cut)), bytes.size() - cut),
              zlib_crc(bytes));
  }
  // A size beyond 32 bits has the effect of its two halves in turn.
  const std::uint64_t half = std::uint64_t{3} << 30;
  EXPECT_EQ(combine_crcs(0x12345678, 0, 2 * half), combine_crcs(combine_crcs(0x12345678, 0, half), 0, half));
}

std::uint64_t cast_bits(DType from, DType to, std::uint64_t bits) {
  std::uint64_t out = 0;
  cast_filter(from, to)->apply(reinterpret_cast<std::byte*>(&bits), reinterpret_cast<std::byte*>(&out), 1);
  return out;
}

TEST(Cast, GivesTheBitsThatPyTorchGives) {
  using enum DType;
  const auto of = [](double value) { return std::bit_cast<std::uint64_t>(value); };
  EXPECT_EQ(cast_bits(float64, float16, of(1 + 0x1p-11 + 0x1p-40)), 0x3C01U);  // Not rounded twice.
  EXPECT_EQ(cast_bits(float64, bfloat16, of(1 + 0x1p-8 + 0x1p-40)), 0x3F81U);
  EXPECT_EQ(cast_bits(float64, float16, of(65520 - 0x1p-30)), 0x7BFFU);
  EXPECT_EQ(cast_bits(float64, float16, of(-65520)), 0xFC00U);
  EXPECT_EQ(cast_bits(float64, float16, of(0x1p-25)), 0U);
  EXPECT_EQ(cast_bits(float64, float16, of(0x1.8p-24)), 2U);
  EXPECT_EQ(cast_bits(float32, bfloat16, 0x00018000), 2U);
  EXPECT_EQ(cast_bits(float32, bfloat16, 0x7FA34001), 0xFFFFU);
  EXPECT_EQ(cast_bits(float16, bfloat16, 0x7D23), 0x7FC0U);
  EXPECT_EQ(cast_bits(float32, float16, 0x7FA34001), 0x7F1AU);
  EXPECT_EQ(cast_bits(bfloat16, float32, 0x7FA3), 0x7FA30000U);
  EXPECT_EQ(cast_filter(float32, float32), nullptr);
}

TEST(Cast, VectorAndPortableKernelsAgree) {
  std::string in = noise(kMiB);
  for (std::size_t i = 0; i < 65536; ++i) std::memcpy(&in[1 + 2 * i], &i, 2);
  const auto dtypes = {DType::float64, DType::float32, DType::float16, DType::bfloat16};
  for (const DType from : dtypes) {
    for (const DType to : dtypes) {
      if (from == to) continue;
      const std::size_t count = in.size() / item_size(from) - 3;
      std::string fast(count * item_size(to) + 1, '\0');
      std::string portable = fast;
      fastest_cast(from, to)(&writable(in)[1], &writable(fast)[1], count);
      portable_cast(from, to)(&writable(in)[1], &writable(portable)[1], count);
      EXPECT_TRUE(fast == portable) << to_string(from) << " to " << to_string(to);
    }
  }
}

TEST(Filters, SwapBytesAndResolveSigns) {
  EXPECT_EQ(filtered(byte_swap_filter(2), "abcdefgh"), "badcfehg");
  EXPECT_EQ(filtered(byte_swap_filter(4), "abcdefgh"), "dcbahgfe");
  EXPECT_EQ(filtered(byte_swap_filter(8), "abcdefgh"), "hgfedcba");
  EXPECT_EQ(filtered(resolve_sign_filter(DType::complex32, true, false), "\1\2\3\4"), "\1\2\3\x84");
  EXPECT_EQ(filtered(resolve_sign_filter(DType::complex32, false, true), "\1\2\3\4"), "\1\x82\3\x84");
  EXPECT_EQ(filtered(resolve_sign_filter(DType::complex32, true, true), "\1\2\3\4"), "\1\x82\3\4");
  EXPECT_EQ(filtered(resolve_sign_filter(DType::float32, false, true), "\1\2\3\x84"), "\1\2\3\4");
  EXPECT_EQ(filtered(resolve_sign_filter(DType::int16, false, true), "\2\0"s), "\xFE\xFF");
  EXPECT_EQ(resolve_sign_filter(DType::boolean, false, true), nullptr);
}

TEST(Filters, AChainCanBeReadInAnyRange) {
  const std::string stored = noise(600'000);
  const FilterPtr swap = byte_swap_filter(2);
  const FilterPtr cast = cast_filter(DType::float32, DType::float64);
  const std::string expected = filtered(cast, filtered(swap, stored));
  const Blob blob{std::make_shared<Probe>("abc" + stored), 3, stored.size(), {}, chain(swap, cast)};
  for (const std::size_t offset : {0U, 3U, 8U}) {
    for (const std::size_t size : {1U, 5U, 16U, 1'100'001U}) {
      std::string out(size, '\0');
      read_range(blob, offset, writable(out));
      EXPECT_TRUE(out == expected.substr(offset, size)) << offset << "+" << size;
    }
  }
}

TEST(Inflate, ReadsInAnyOrder) {
  const std::string bytes = noise(700'000);
  const std::string stream = deflated(bytes);
  const Blob framed{memory_source("a", "H\3-" + stream), 0, stream.size(), {}, {}, &kFraming};
  const SourcePtr source = inflate_source(framed, bytes.size());
  for (const std::size_t offset : {300'000U, 5U, 699'000U, 0U}) {
    EXPECT_TRUE(read_string(*source, offset, 1000) == bytes.substr(offset, 1000));
  }
}

TEST(Inflate, RefusesABadStream) {
  const std::string stream = deflated(noise(1000));
  const auto reading = [](const std::string& compressed, std::size_t size) {
    return [=] { (void)read_string(*inflate_source(blob_of(compressed), size), 0, size); };
  };
  EXPECT_TRUE(fails_with(ErrorKind::damaged, "more than the recorded 999", reading(stream, 999)));
  EXPECT_TRUE(fails_with(ErrorKind::damaged, "not the recorded 1001", reading(stream, 1001)));
  EXPECT_TRUE(fails_with(ErrorKind::damaged, "stops before", reading(stream.substr(0, 500), 1000)));
  EXPECT_TRUE(fails_with(ErrorKind::damaged, "is invalid", reading("\xFF\xFF", 1000)));
}

std::string gathered_item_by_item(const std::string& input, const GatherPiece& piece) {
  std::int64_t count = 1;
  for (const std::int64_t size : piece.shape) count *= size;
  std::string out;
  for (std::int64_t item = 0; item < count; ++item) {
    std::int64_t at = 0;
    std::int64_t rest = item;
    for (std::size_t i = piece.shape.size(); i-- > 0; rest /= piece.shape[i]) {
      at += rest % piece.shape[i] * piece.strides[i];
    }
    out.append(input, piece.in_offset + static_cast<std::size_t>(at) * piece.item_size, piece.item_size);
  }
  return out;
}

GatherPiece random_piece(std::mt19937_64& random, std::uint64_t out_offset) {
  constexpr std::array<std::int64_t, 8> kStrides{0, 1, 1, 2, 7, 49, 1500, 5000};
  GatherPiece piece{out_offset, random() % 100, std::size_t{1} << (random() % 5)};
  for (std::size_t rank = random() % 5; rank > 0; --rank) {
    piece.shape.push_back(static_cast<std::int64_t>(random() % 8));
    piece.strides.push_back(kStrides.at(random() % kStrides.size()));
  }
  return piece;
}

TEST(Gather, MatchesAPlainLoopOnRandomViews) {
  const std::string stored = noise(2 * kMiB);
  const std::string swapped = filtered(byte_swap_filter(4), stored);
  const auto probe = std::make_shared<Probe>("H\2" + stored);
  const std::array inputs{blob_of(stored), Blob{probe, 0, stored.size(), {}, {}, &kFraming},
                          Blob{probe, 2, stored.size(), {}, byte_swap_filter(4)}};
  std::mt19937_64 random(3);
  for (std::size_t round = 0; round < 600; ++round) {
    const Blob& input = inputs.at(round % 3);
    std::vector<GatherPiece> pieces;
    std::string expected;
    for (int i = 0; i < 3; ++i) {
      pieces.push_back(random_piece(random, expected.size()));
      expected += gathered_item_by_item(input.filter ? swapped : stored, pieces.back());
      expected.append(random() % 3, '\0');
    }
    const SourcePtr source = gather_source(input, pieces, expected.size());
    const std::size_t cut = random() % (expected.size() + 1);
    ASSERT_TRUE(read_string(*source, 0, cut) + read_string(*source, cut, expected.size() - cut) == expected)
        << "round " << round;
  }
}

TEST(Gather, ReadsLittleMoreThanItNeeds) {
  const std::string stored = noise(4 * kMiB);
  const auto cost = [&](const GatherPiece& piece) {
    const auto probe = std::make_shared<Probe>(stored);
    const std::string expected = gathered_item_by_item(stored, piece);
    const SourcePtr source = gather_source({probe, 0, stored.size()}, {piece}, expected.size());
    EXPECT_TRUE(read_string(*source, 0, expected.size()) == expected);
    return std::pair(probe->requests.load(), probe->bytes_read.load());
  };
  EXPECT_EQ(cost({0, 64, 8, {100, 100}, {100, 1}}), std::pair(1UL, 80'000UL));  // A slice.
  EXPECT_EQ(cost({0, 0, 8, {64}, {8192}}), std::pair(64UL, 512UL));             // A column.
  EXPECT_EQ(cost({0, 0, 8, {1000, 100}, {0, 1}}), std::pair(1UL, 800UL));       // An expanded row.
  EXPECT_EQ(cost({0, 0, 16, {512, 512}, {1, 512}}), std::pair(4UL, 4 * kMiB));  // A transpose.
}

TEST(Gather, ASequentialInputIsNotTraversedOnceForEachRequest) {
  const std::string stored = noise(2 * kMiB);
  const auto probe = std::make_shared<Probe>(stored, Access::sequential);
  const GatherPiece transpose{0, 0, 16, {512, 256}, {1, 512}};
  const SourcePtr source = gather_source({probe, 0, stored.size()}, {transpose}, stored.size());
  std::string out;
  while (out.size() < stored.size()) out += read_string(*source, out.size(), 4096);
  EXPECT_TRUE(out == gathered_item_by_item(stored, transpose));
  EXPECT_LT(probe->traversed, 20 * stored.size());  // Not 512 times.
}

}  // namespace
}  // namespace ferry::detail::io_test
