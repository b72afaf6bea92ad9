// read_blobs(), write_layout(), and the memory that loads go to.
#include <sys/mman.h>
#include <unistd.h>
#include <latch>

#include <algorithm>
#include <set>
#include <thread>

#include "io/filters.h"
#include "io/memory/host_memory.h"
#include "io/memory/prefault.h"
#include "io/sources/inflate.h"
#include "io/transfer/write_layout.h"
#include "io_support.h"

namespace ferry::detail::io_test {
namespace {

/// This is deliberately not a std::exception.
struct Foreign {};

class MemorySink final : public Sink {
 public:
  explicit MemorySink(bool in_order = false) : in_order_(in_order) {}
  [[nodiscard]] bool sequential() const override { return in_order_; }
  void reserve(std::uint64_t size) override { bytes.assign(size, '?'); }
  void commit() override {}

  void write(std::uint64_t offset, std::span<const std::byte> block) override {
    if (offset >= fail_from) throw Foreign{};
    EXPECT_EQ((offset | reinterpret_cast<std::uintptr_t>(block.data())) % kSinkAlignment, 0U);
    if (in_order_) {
      EXPECT_EQ(std::exchange(next_, offset + block.size()), offset);
    }
    std::memcpy(&bytes.at(offset), block.data(), block.size());
  }

  std::string bytes;
  std::uint64_t fail_from = UINT64_MAX;

 private:
  bool in_order_;
  std::uint64_t next_ = 0;
};

/// Blobs, and the bytes that each should give.
struct Sample {
  std::vector<Blob> blobs;
  std::vector<std::string> values;
  std::shared_ptr<Probe> file;
};

Sample framed_records(const std::vector<std::size_t>& sizes, Access access = Access::random) {
  Sample sample;
  std::string file;
  for (const std::size_t size : sizes) {
    sample.values.push_back(noise(size, file.size()));
    sample.blobs.push_back({nullptr, file.size(), size, zlib_crc(sample.values.back()), {}, &kFraming});
    file += "H\5..." + sample.values.back();
  }
  sample.file = std::make_shared<Probe>(file, access);
  for (Blob& blob : sample.blobs) blob.source = sample.file;
  return sample;
}

void set_filter(Sample& sample, std::size_t index, const FilterPtr& filter) {
  sample.blobs[index].filter = filter;
  sample.values[index] = filtered(filter, sample.values[index]);
}

void expect_loads(const Sample& sample) {
  std::vector<std::uint64_t> sizes;
  sizes.reserve(sample.blobs.size());
  for (const Blob& blob : sample.blobs) sizes.push_back(blob.size());
  const HostArena arena(sizes);
  const ReadOptions options{.prepare = [&](std::span<std::byte> range) { arena.prepare(range); }};
  EXPECT_TRUE(read_blobs(sample.blobs, arena.pointers(), options).empty());
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    ASSERT_EQ(std::memcmp(arena.pointers()[i], sample.values[i].data(), sizes[i]), 0) << "blob " << i;
  }
}

Layout layout_of(const std::vector<Blob>& blobs, std::size_t lead = 1) {
  Layout layout;
  layout.add_bytes(noise(lead));
  for (const Blob& blob : blobs) layout.add_blob(blob);
  for (std::size_t i = 0; i < blobs.size(); ++i) layout.add_checksum_of(i);
  return layout;
}

void expect_writes(const Sample& sample, std::size_t lead = 1, bool in_order = false) {
  std::string expected = noise(lead);
  for (const std::string& value : sample.values) expected += value;
  for (const std::string& value : sample.values) {
    const std::uint32_t crc = zlib_crc(value);
    for (unsigned shift = 0; shift < 32; shift += 8) expected += static_cast<char>(crc >> shift);
  }
  MemorySink sink(in_order);
  EXPECT_FALSE(write_layout(layout_of(sample.blobs, lead), sink));
  EXPECT_TRUE(sink.bytes == expected) << "lead " << lead;
}

TEST(Transfer, MovesBlobsOfEverySizeFromEveryKindOfSource) {
  for (const Access access : {Access::random, Access::bulk, Access::sequential}) {
    Sample sample = framed_records({0, 8, 9 * kMiB + 1, 100, 0, 2 * kMiB + 2, 40'000, 64}, access);
    set_filter(sample, 3, byte_swap_filter(4));
    set_filter(sample, 5, cast_filter(DType::float16, DType::float64));
    locate(sample.blobs);
    sample.blobs.push_back({});
    sample.values.emplace_back();
    sample.file->rewinds = sample.file->requests = 0;
    expect_loads(sample);
    expect_writes(sample, 3, access == Access::bulk);
    if (access == Access::sequential) {
      EXPECT_EQ(sample.file->rewinds, 2U);  // Once to start each transfer.
    } else if (access == Access::bulk) {
      EXPECT_LT(sample.file->requests, 20U);
    }
  }
}

TEST(Transfer, UnitsAndChecksumsMayStraddleBlocks) {
  Sample sample = framed_records({4});
  set_filter(sample, 0, cast_filter(DType::float32, DType::float64));
  for (const std::size_t back : {0U, 1U, 7U, 8U, 9U, 11U, 12U}) expect_writes(sample, 4 * kMiB - back);
  expect_writes({}, 0);
}

TEST(Transfer, MergesTheReadsOfTinyRecordsInAnyOrder) {
  Sample sample = framed_records(std::vector<std::size_t>(20'000, 40));
  std::shuffle(sample.blobs.begin(), sample.blobs.end(), std::mt19937(1));
  std::shuffle(sample.values.begin(), sample.values.end(), std::mt19937(1));
  expect_loads(sample);
  expect_writes(sample);
  EXPECT_LE(sample.file->requests, 16U);
}

TEST(Transfer, SkipsWhatIsNotWanted) {
  const Sample sample = framed_records({10, 100'000, 10});
  expect_loads({{sample.blobs[0], sample.blobs[2]}, {sample.values[0], sample.values[2]}, {}});
  EXPECT_EQ(sample.file->bytes_read, 24U);
}

TEST(Transfer, NamesEveryDamagedBlob) {
  std::vector<Blob> blobs = framed_records({10, 9 * kMiB, 10, 10, 10}).blobs;
  blobs[1].crc = 1;
  blobs[2].offset += 1;
  blobs[4].stored_size += 1;
  blobs.push_back({inflate_source(blob_of("\xFF\xFF"), 10), 0, 10});
  const std::vector<BlobDamage> damage = read_blobs(blobs, {});
  const std::vector<std::pair<std::size_t, std::string>> expected{{1, "not the recorded 00000001"},
                                                                  {2, "header"},
                                                                  {4, "passes the end"},
                                                                  {5, "compressed data is invalid"}};
  ASSERT_EQ(damage.size(), expected.size());
  for (std::size_t i = 0; i < damage.size(); ++i) {
    EXPECT_EQ(damage[i].blob, expected[i].first);
    EXPECT_NE(damage[i].cause.find(expected[i].second), std::string::npos) << damage[i].cause;
    MemorySink sink;
    const BlobDamage first =
        write_layout(layout_of({blobs[0], blobs[damage[i].blob], blobs[3]}), sink).value_or(BlobDamage{});
    EXPECT_EQ(first.blob, 1U);
    EXPECT_EQ(first.cause, damage[i].cause);
  }
  EXPECT_EQ(read_blobs(blobs, {}, {.verify = false}).size(), 3U);
  EXPECT_TRUE(fails_with(ErrorKind::damaged, "probe.pt is damaged", [&] { locate(blobs); }));
}

TEST(Transfer, ForeignExceptionsReachTheCaller) {
  const Sample sample = framed_records({20 * kMiB});
  const Layout layout = layout_of(sample.blobs);
  for (const bool in_order : {false, true}) {
    MemorySink sink(in_order);
    sink.fail_from = 4 * kMiB;
    EXPECT_THROW((void)write_layout(layout, sink), Foreign);
  }
  sample.file->before_read = [](std::uint64_t offset) {
    if (offset > 9 * kMiB && offset < 10 * kMiB) throw Foreign{};
  };
  MemorySink sink;
  EXPECT_THROW((void)write_layout(layout, sink), Foreign);
  EXPECT_THROW((void)read_blobs(sample.blobs, {}), Foreign);
}

TEST(Transfer, ProgressRunsOnTheCallingThreadAndCanCancel) {
  const Sample sample = framed_records({20 * kMiB});
  const Layout layout = layout_of(sample.blobs);
  std::uint64_t last = 0;
  const Progress watch = [&, caller = std::this_thread::get_id()](std::uint64_t done, std::uint64_t) {
    EXPECT_EQ(std::this_thread::get_id(), caller);
    EXPECT_GE(done, std::exchange(last, done));
  };
  EXPECT_TRUE(read_blobs(sample.blobs, {}, {.progress = watch}).empty());
  EXPECT_EQ(std::exchange(last, 0), 20 * kMiB);
  MemorySink sink;
  EXPECT_FALSE(write_layout(layout, sink, watch));
  EXPECT_EQ(last, layout.size());

  sample.file->bytes_read = 0;
  sample.file->before_read = [](std::uint64_t) {
    std::this_thread::sleep_for(std::chrono::milliseconds(30));
  };
  const Progress cancel = [&](std::uint64_t, std::uint64_t) {
    if (sample.file->bytes_read > 100) throw Foreign{};
  };
  EXPECT_THROW((void)write_layout(layout, sink, cancel), Foreign);
  EXPECT_LT(sample.file->bytes_read.exchange(0), 20 * kMiB);
  EXPECT_THROW((void)read_blobs(sample.blobs, {}, {.progress = cancel}), Foreign);
  EXPECT_LT(sample.file->bytes_read, 20 * kMiB);
}

struct Footprint {
  std::size_t mapped = 0;
  std::size_t resident = 0;
};

Footprint footprint(std::byte* start, std::size_t size) {
  const auto page = static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
  Footprint found;
  for (std::size_t at = 0; at < size; at += page) {
    unsigned char flags = 0;
    if (::mincore(start + at, page, &flags) != 0) continue;
    found.mapped += page;
    found.resident += (flags & 1U) * page;
  }
  return found;
}

TEST(HostArena, ASurvivorKeepsItsBytesAndLittleElse) {
  std::vector<std::uint64_t> sizes(3000);
  for (std::size_t i = 0; i < sizes.size(); ++i) sizes[i] = i % 500 == 7 ? 3 * kMiB + i : i % 300;
  constexpr std::size_t kSurvivor = 1508;
  std::vector<std::byte*> pointers;
  std::vector<void*> taken;
  void* survivor = nullptr;
  {
    HostArena arena(sizes);
    pointers.assign(arena.pointers().begin(), arena.pointers().end());
    for (std::size_t i = 0; i < sizes.size(); ++i) {
      EXPECT_EQ(reinterpret_cast<std::uintptr_t>(pointers[i]) % 64, 0U);
      std::memset(pointers[i], i == kSurvivor ? 1 : 2, sizes[i]);
      if (i % 2 == 1) taken.push_back(arena.take(i));
    }
    survivor = arena.take(kSurvivor);
  }
  EXPECT_EQ(std::set(pointers.begin(), pointers.end()).size(), sizes.size());
  const auto span = static_cast<std::size_t>(pointers.back() - pointers.front());
  EXPECT_GE(footprint(pointers.front(), span).resident, 18 * kMiB);

  const auto release_from = [&](std::size_t first) {
    for (std::size_t i = first; i < taken.size(); i += 2) HostArena::release(taken[i]);
  };
  // The thread is running before anything is unmapped, so that its own memory cannot land in a hole.
  std::latch started(2);
  std::thread other([&] {
    started.arrive_and_wait();
    release_from(0);
  });
  started.arrive_and_wait();
  release_from(1);
  other.join();
  EXPECT_LE(footprint(pointers.front(), span).resident, 128 * kKiB);
  EXPECT_LE(footprint(pointers.front(), span).mapped, 4 * kMiB);
  EXPECT_EQ(std::count(pointers[kSurvivor], pointers[kSurvivor] + sizes[kSurvivor], std::byte{1}),
            static_cast<std::ptrdiff_t>(sizes[kSurvivor]));
  HostArena::release(survivor);
}

TEST(PageSizeChooser, FollowsTheCheaperSize) {
  PageSizeChooser chooser;
  const auto huge_of_500 = [&](int huge_cost, int small_cost) {
    int count = 0;
    for (int i = 0; i < 500; ++i) {
      count += chooser.huge() ? 1 : 0;
      const int preemption = i % 7 == 0 ? 10'000 : 0;
      chooser.record(std::chrono::microseconds((chooser.huge() ? huge_cost : small_cost) + preemption));
    }
    return count;
  };
  EXPECT_EQ(huge_of_500(160, 1000), 500);
  EXPECT_LT(huge_of_500(4000, 1000), 50);
  EXPECT_GT(huge_of_500(160, 1000), 430);
  EXPECT_GT(huge_of_500(4000, 4600), 450);
}

TEST(HostArena, RefusesSizesThatOverflow) {
  EXPECT_THROW(HostArena(std::vector<std::uint64_t>{UINT64_MAX, 64}), std::bad_alloc);
}

}  // namespace
}  // namespace ferry::detail::io_test
