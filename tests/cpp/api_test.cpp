// The public API, used as a program with no PyTorch would use it.
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <tensorferry/builder.h>
#include <tensorferry/checkpoint.h>

#include <array>
#include <atomic>
#include <numeric>
#include <random>
#include <sstream>
#include <thread>

namespace ferry::api_test {
namespace {

namespace fs = std::filesystem;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

constexpr std::array<float, 6> kMatrix{0, 1, 2, 3, 4, 5};

template <typename Values>
std::span<const std::byte> raw(const Values& values) {
  return std::as_bytes(std::span(values));
}

std::vector<float> floats(const Item& item) {
  std::vector<float> values(item.tensor().nbytes / sizeof(float));
  item.read(std::as_writable_bytes(std::span(values)));
  return values;
}

std::string saved(const Checkpoint& checkpoint, const SaveOptions& options = {}) {
  std::string bytes;
  checkpoint.save_to(
      [&](std::span<const std::byte> block) {
        bytes.append(reinterpret_cast<const char*>(block.data()), block.size());
      },
      options);
  return bytes;
}

Checkpoint reopened(const std::string& bytes) {
  return Checkpoint::from_memory(std::vector(raw(bytes).begin(), raw(bytes).end()), "copy.pt");
}

Error error_of(const std::function<void()>& step) {
  try {
    step();
  } catch (const Error& error) {
    return error;
  }
  ADD_FAILURE() << "nothing was thrown";
  return {ErrorKind::io, ""};
}

Checkpoint of_every_kind() {
  static constexpr std::array<std::int64_t, 1> kStep{9};
  const Device gpu("cuda:3");
  CheckpointBuilder builder;
  builder.add_tensor("state_dict/w", {.shape = {2, 3}, .bytes = raw(kMatrix), .device = gpu});
  builder.add_tensor("state_dict/tied", {.shape = {2, 3}, .bytes = raw(kMatrix), .device = gpu});
  builder.add_tensor("state_dict/transposed",
                     {.shape = {3, 2}, .bytes = raw(kMatrix), .strides = {1, 3}, .device = gpu});
  builder.add_tensor("state_dict/row", {.shape = {3}, .bytes = raw(kMatrix), .offset = 3, .device = gpu});
  builder.add_tensor("state_dict/none", {.shape = {0, 2}, .device = gpu});
  builder.add_tensor("state_dict/step", {.dtype = DType::int64, .bytes = raw(kStep)});
  builder.add_integer("epoch", 3);
  builder.add_real("lr", 0.5);
  builder.add_string("name", "caf\xc3\xa9");
  builder.add_boolean("done", true);
  builder.add_none("best");
  builder.add_integer("sizes/0", 1);
  builder.add_integer("sizes/1/deep", 2);
  builder.add_dict("state");
  builder.add_string("state/7", "seven");
  builder.add_string("state/\"7\"", "text");
  builder.add_list("empty");
  builder.add_integer("\"a/b\"", 1);
  return builder.build();
}

class Api : public ::testing::Test {
 protected:
  void SetUp() override { fs::create_directory(folder); }
  void TearDown() override { fs::remove_all(folder); }

  const fs::path folder = fs::temp_directory_path() / ("ferry-api-" + std::to_string(std::random_device()()));
};

TEST_F(Api, WhatWasBuiltIsSavedAndBrowsed) {
  EXPECT_EQ(of_every_kind().format(), "in-memory");
  of_every_kind().save(FERRY_BUILT);  // judge.py gives this file to PyTorch.
  const Checkpoint checkpoint = Checkpoint::open(FERRY_BUILT);
  EXPECT_EQ(checkpoint.format(), "torch-zip");
  EXPECT_THAT(checkpoint.warnings(), IsEmpty());
  EXPECT_EQ(checkpoint["epoch"].integer(), 3);
  EXPECT_EQ(checkpoint["epoch"].real(), 3.0);
  EXPECT_EQ(checkpoint["lr"].real(), 0.5);
  EXPECT_TRUE(checkpoint["done"].boolean());
  EXPECT_EQ(to_string(checkpoint["best"].kind()), "none");
  EXPECT_EQ(checkpoint["sizes"]["1/deep"].path(), "sizes/1/deep");
  EXPECT_EQ(checkpoint["sizes"][0].index(), 0);
  EXPECT_EQ(checkpoint["state/\"7\""].index(), std::nullopt);
  EXPECT_EQ(checkpoint["sizes"].type_name(), "list");
  EXPECT_EQ(checkpoint["sizes"].same_as(), std::nullopt);
  EXPECT_EQ(checkpoint["state/7"].string(), "seven");
  EXPECT_EQ(checkpoint["state/\"7\""].string(), "text");
  EXPECT_EQ(checkpoint.root().children().back().key(), "a/b");
  EXPECT_FALSE(checkpoint.contains("sizes/2"));

  const Item transposed = checkpoint["state_dict/transposed"];
  EXPECT_THAT(transposed.tensor().strides, ElementsAre(1, 3));
  EXPECT_EQ(transposed.tensor().device, Device("cuda:3"));
  EXPECT_EQ(transposed.tensor().storage, checkpoint["state_dict/w"].tensor().storage);
  EXPECT_THAT(floats(transposed), ElementsAre(0, 3, 1, 4, 2, 5));
  EXPECT_THAT(checkpoint["state_dict/none"].read(), IsEmpty());
  std::array<float, 6> storage{};
  checkpoint["state_dict/row"].read_storage(std::as_writable_bytes(std::span(storage)));
  EXPECT_EQ(storage, kMatrix);
}

TEST_F(Api, RandomViewsReadAsTheirStridesSay) {
  std::mt19937 random(1);
  std::vector<float> base(4096);
  std::iota(base.begin(), base.end(), 0.0F);
  for (int round = 0; round < 100; ++round) {
    const auto below = [&](unsigned end) { return static_cast<std::int64_t>(random() % end); };
    const TensorData view{.shape = {below(5), below(5)},
                          .bytes = raw(base),
                          .strides = {below(40), below(40)},
                          .offset = below(99)};
    std::vector<float> expected;
    for (std::int64_t row = 0; row < view.shape[0]; ++row) {
      for (std::int64_t column = 0; column < view.shape[1]; ++column)
        expected.push_back(
            static_cast<float>(view.offset + row * view.strides[0] + column * view.strides[1]));
    }
    CheckpointBuilder builder;
    builder.add_tensor("v", view);
    Checkpoint copy = reopened(
        saved(builder.build(), {.format = round % 2 == 0 ? OutputFormat::torch : OutputFormat::safetensors}));
    copy.edit({.compact = round % 3 == 0});
    EXPECT_EQ(floats(copy["v"]), expected) << round;
  }
}

TEST_F(Api, TheBuilderRefusesWhatDoesNotFitAndStaysAsItWas) {
  CheckpointBuilder builder;
  builder.add_integer("a/b", 1);
  for (const char* path : {"a", "a/b", "a/b/c", "list/1", "x/y/2", "a/*", "<root>", "", "\xff"})
    EXPECT_EQ(error_of([&] { builder.add_none(path); }).kind(), ErrorKind::argument) << path;
  constexpr std::int64_t kHuge = std::int64_t{1} << 62;
  for (TensorData tensor : std::vector<TensorData>{{.shape = {7}},
                                                   {.shape = {5}},
                                                   {.shape = {-6}},
                                                   {.shape = {kHuge, 4}},
                                                   {.shape = {3}, .strides = {3}},
                                                   {.shape = {3}, .strides = {kHuge}},
                                                   {.shape = {3}, .strides = {-1}, .offset = 3},
                                                   {.shape = {3}, .strides = {1, 1}},
                                                   {.shape = {3}, .offset = 4},
                                                   {.dtype = DType::qint32, .shape = {6}},
                                                   {.shape = {6}, .device = Device("meta")}}) {
    tensor.bytes = raw(kMatrix);
    EXPECT_THAT(error_of([&] { builder.add_tensor("new/t", tensor); }).cause(),
                HasSubstr("'new/t' cannot be added"));
  }
  EXPECT_EQ(builder.build().root().children().size(), 1U);
  EXPECT_THAT(builder.build().root().children(), IsEmpty());
}

TEST_F(Api, AnItemKeepsItsInputAlive) {
  auto values = std::make_shared<std::vector<float>>(3, 7.0F);
  CheckpointBuilder builder;
  builder.add_tensor("t", {.shape = {3}, .bytes = raw(*values), .owner = values});
  values.reset();
  const Item item = builder.build()["t"];
  EXPECT_THAT(floats(item), ElementsAre(7, 7, 7));
}

/// It seeks one stream, so reads that overlapped would go wrong.
class StreamReader final : public Reader {
 public:
  explicit StreamReader(const std::string& bytes) : stream_(bytes), size_(bytes.size()) {}

  [[nodiscard]] std::uint64_t size() const override { return size_; }
  void read(std::uint64_t offset, std::span<std::byte> out) override {
    if (broken) throw std::domain_error("the line is down");
    EXPECT_EQ(++inside_, 1);
    stream_.seekg(static_cast<std::streamoff>(offset))
        .read(reinterpret_cast<char*>(out.data()), std::ssize(out));
    fetched += out.size();
    --inside_;
  }

  bool broken = false;
  std::uint64_t fetched = 0;

 private:
  std::istringstream stream_;
  std::uint64_t size_;
  std::atomic<int> inside_ = 0;
};

TEST_F(Api, AReaderIsAskedInTurnAndOnlyForWhatIsNeeded) {
  const std::vector<float> large(6 << 20, 1.0F);
  CheckpointBuilder builder;
  builder.add_tensor("large", {.shape = {std::ssize(large)}, .bytes = raw(large)});
  builder.add_tensor("view", {.shape = {2}, .bytes = raw(large), .strides = {1}});
  const std::string bytes = saved(builder.build());
  const auto reader = std::make_shared<StreamReader>(bytes);
  const Checkpoint checkpoint = Checkpoint::from_reader(reader, "remote.pt");
  EXPECT_EQ(checkpoint.inventory({"large"}).tensors.size(), 1U);
  EXPECT_LT(reader->fetched, bytes.size() / 4);
  for (int i = 0; i < 10; ++i) EXPECT_THAT(floats(checkpoint["view"]), ElementsAre(1, 1));
  EXPECT_LT(reader->fetched, bytes.size() * 3 / 2) << "the storage is verified once";
  EXPECT_TRUE(saved(checkpoint) == bytes);
  reader->broken = true;
  EXPECT_THROW(static_cast<void>(checkpoint.verify()), std::domain_error);
}

TEST_F(Api, DamageIsFoundThroughEveryViewOfAStorage) {
  std::string bytes = saved(of_every_kind());
  bytes[bytes.find(std::string_view(reinterpret_cast<const char*>(kMatrix.data()), sizeof kMatrix))] ^= 1;
  Checkpoint checkpoint = reopened(bytes);
  EXPECT_EQ(checkpoint.verify().damage.size(), 1U);
  for (const char* path : {"state_dict/w", "state_dict/row", "state_dict/row"})
    EXPECT_EQ(error_of([&] { floats(checkpoint[path]); }).kind(), ErrorKind::damaged) << path;
  checkpoint.edit({.keep = {"state_dict/row"}, .compact = true});
  EXPECT_EQ(error_of([&] { floats(checkpoint["state_dict/row"]); }).kind(), ErrorKind::damaged);
}

TEST_F(Api, MisuseIsNamed) {
  Checkpoint checkpoint = Checkpoint::open(FERRY_EXAMPLE);
  const Error missing = error_of([&] { static_cast<void>(checkpoint["state_dict"]["encoder.0.wieght"]); });
  EXPECT_EQ(missing.kind(), ErrorKind::no_match);
  EXPECT_THAT(missing.cause(), HasSubstr("'state_dict/encoder.0.wieght' matches nothing"));
  EXPECT_THAT(missing.remedy(), HasSubstr("are:\n  state_dict/encoder.0.weight"));
  EXPECT_THAT(missing.what(), HasSubstr(missing.cause() + "\n  The nearest"));

  EXPECT_EQ(error_of([&] { checkpoint.save_to({}); }).kind(), ErrorKind::argument);
  EXPECT_EQ(error_of([&] { checkpoint.save(folder / std::string("a\0b", 3)); }).kind(), ErrorKind::argument);
  EXPECT_TRUE(fs::is_empty(folder));

  const Item epoch = checkpoint["epoch"];
  EXPECT_EQ(error_of([&] { static_cast<void>(epoch.device()); }).kind(), ErrorKind::mismatch);
  EXPECT_THAT(error_of([&] { checkpoint["state_dict/encoder.0.bias"].read({}); }).cause(),
              HasSubstr("needs a buffer of 64 bytes"));
  const Progress edit_meanwhile = [&](std::uint64_t, std::uint64_t) { checkpoint.edit({}); };
  EXPECT_THAT(error_of([&] { static_cast<void>(checkpoint.verify(edit_meanwhile)); }).cause(),
              HasSubstr("at the same time"));
  EXPECT_EQ(error_of([&] { checkpoint.edit({.drop = {"nothing"}}); }).kind(), ErrorKind::no_match);
  EXPECT_EQ(epoch.integer(), 1);
  checkpoint.edit({.drop = {"optimizer_states"}});
  EXPECT_THAT(error_of([&] { static_cast<void>(epoch.integer()); }).cause(), HasSubstr("has been edited"));
}

TEST_F(Api, ThreadsReadAtOnce) {
  const Checkpoint checkpoint = reopened(saved(of_every_kind()));
  std::vector<std::thread> threads;
  threads.reserve(4);
  for (int i = 0; i < 4; ++i)
    threads.emplace_back([&] { EXPECT_THAT(floats(checkpoint["state_dict/row"]), ElementsAre(3, 4, 5)); });
  for (std::thread& thread : threads) thread.join();
}

TEST_F(Api, EachFixOfTheDeviceReportCuresAndChangesNoValue) {
  const Checkpoint original = Checkpoint::open(FERRY_EXAMPLE);
  const DeviceReport report = original.device_report();
  EXPECT_THAT(original.devices(), ElementsAre(Device("cpu"), Device("cuda:3")));
  ASSERT_EQ(report.strays.size(), 1U);
  EXPECT_THAT(to_text(report), HasSubstr("state_dict/worst_image  on cpu, belongs on cuda:3"));
  EXPECT_THAT(to_json(report), HasSubstr(R"("belongs_on": "cuda:3")"));
  ASSERT_EQ(report.fixes.size(), 3U);
  for (const DeviceReport::Fix& fix : report.fixes) {
    Checkpoint fixed = Checkpoint::open(FERRY_EXAMPLE);
    fixed.edit(fix.edits);
    EXPECT_THAT(fixed.device_report().strays, IsEmpty()) << fix.purpose;
    const Diff diff = original.diff(fixed);
    EXPECT_TRUE(diff.equal());
    EXPECT_EQ(to_string(diff.changes.at(0).kind), "device");
  }
}

TEST_F(Api, DiffTakesTolerancesAndSelectors) {
  const Checkpoint original = Checkpoint::open(FERRY_EXAMPLE);
  Checkpoint rounded = Checkpoint::open(FERRY_EXAMPLE);
  rounded.edit({.cast = DType::bfloat16});
  rounded.edit({.cast = DType::float32});
  const Diff diff = original.diff(rounded, {.selectors = {"state_dict/encoder.0.bias"}});
  ASSERT_EQ(diff.changes.size(), 1U);
  EXPECT_EQ(diff.changes[0].numbers.value().elements, 16U);
  EXPECT_THAT(to_text(diff), HasSubstr("1 difference."));
  EXPECT_THAT(to_json(diff), HasSubstr(R"("equal": false)"));
  EXPECT_TRUE(original.diff(rounded, {.rtol = 0.01}).equal());
  EXPECT_EQ(error_of([&] { static_cast<void>(original.diff(rounded, {.atol = -1})); }).kind(),
            ErrorKind::argument);
}

TEST_F(Api, ADryRunOfShardsReportsWhatTheSaveThenWrites) {
  Checkpoint weights = Checkpoint::open(FERRY_EXAMPLE);
  weights.edit({.root = "state_dict"});
  const SaveReport planned = weights.save(folder / "out", {.max_shard_size = 8000, .dry_run = true});
  EXPECT_TRUE(fs::is_empty(folder));
  const SaveReport written = weights.save(folder / "out", {.max_shard_size = 8000});
  EXPECT_EQ(written.path, folder / "out/pytorch_model.bin.index.json");
  EXPECT_EQ(to_string(written.format), "torch");
  EXPECT_EQ(std::tie(planned.path, planned.shards, planned.nbytes),
            std::tie(written.path, written.shards, written.nbytes));

  const Checkpoint shards = Checkpoint::open(folder / "out");
  EXPECT_TRUE(shards.is_sharded());
  EXPECT_TRUE(shards.diff(weights).equal());
  for (const fs::path& part : fs::directory_iterator(folder / "out")) {
    for (const bool dry_run : {true, false})
      EXPECT_THAT(error_of([&] { shards.save(part, {.dry_run = dry_run}); }).cause(),
                  HasSubstr("is a part of the sharded input"));
  }
}

}  // namespace
}  // namespace ferry::api_test
