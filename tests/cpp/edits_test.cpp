#include <map>
#include <random>

#include "base/devices.h"
#include "documents.h"
#include "graph/selection.h"
#include "inventory/inventory.h"
#include "ops/edit.h"

namespace ferry::detail {
namespace {

using ::testing::ElementsAre;

std::vector<std::string> selected(const Document& document, std::string_view selector) {
  const Outline outline(document);
  std::vector<std::string> paths;
  for (const EntryId id : select_tops(outline, Selector(selector))) paths.push_back(outline.path(id));
  return paths;
}

std::vector<std::string> placed(const Document& document) {
  std::vector<std::string> rows;
  for (const TensorRow& row : make_inventory(document).tensors)
    rows.push_back(row.path + " " + row.device.str());
  return rows;
}

TEST(Device, SuggestsTheRightSpelling) {
  EXPECT_EQ(Device("CUDA:0").str(), "cuda:0");
  EXPECT_EQ(Device("cpu:0").str(), "cpu");
  for (const auto* typed : {"gpu1", "cuda1", "cdua:1", "1", "cuda:01"}) {
    EXPECT_THAT([typed] { Device{typed}; }, throws_error(ErrorKind::argument, "Did you mean cuda:1?"));
  }
  const Device exotic = Device::from_tag("acme:2");
  EXPECT_EQ(parse_device("acme:0", {&exotic, 1}).str(), "acme:0");
  EXPECT_LT(Device("cuda:2"), Device("cuda:10"));
}

TEST(DeviceMap, TakesOneHopAndPrefersAnExactMatch) {
  const DeviceMap map(
      DeviceMap::Pairs{{Device("cuda"), Device("cpu")}, {Device("cuda:3"), Device("cuda:0")}});
  EXPECT_EQ(map(Device("cuda:3")), Device("cuda:0"));
  EXPECT_EQ(map(Device("cuda:0")), Device("cpu"));
  EXPECT_EQ(map(Device("mps")), Device("mps"));
}

TEST(Selector, EveryPrintedPathSelectsItself) {
  constexpr std::string_view kAlphabet = "a0-/*=\"\\[]<> \n\x1b";
  std::mt19937 random(2);
  for (int trial = 0; trial < 300; ++trial) {
    Builder b;
    std::map<std::string, NodeId> pairs{{"é\xe2\x80\x8b", Graph::kTrue}, {"0", Graph::kTrue}};
    while (pairs.size() < 8) {
      std::string key(random() % 4, ' ');
      for (char& c : key) c = kAlphabet[random() % kAlphabet.size()];
      pairs[key] = b.dict({{key, Graph::kNone}});
    }
    b.document.root = b.dict({pairs.begin(), pairs.end()});
    b.graph.append(b.document.root,
                   std::vector{b.graph.add_integer(0), Graph::kNone, b.graph.add_real(1.5), Graph::kNone});
    for (const std::string& path : all_paths(b.document))
      EXPECT_THAT(selected(b.document, path), ElementsAre(path));
  }
}

TEST(Selector, StopsAtDotBoundaries) {
  Builder b;
  b.document.root = b.dict({{"model", b.dict({{"enc.0.w", b.tensor(1)}, {"enc2.w", b.tensor(1)}})}});
  EXPECT_THAT(selected(b.document, "model/enc"), ElementsAre("model/enc.0.w"));
  EXPECT_THAT(selected(b.document, "**/*2"), ElementsAre("model/enc2.w"));
  EXPECT_THAT([&] { selected(b.document, "enc2"); },
              throws_error(ErrorKind::no_match, "are:\n    model/enc2.w"));
}

TEST(Edits, KeepingASecondPathKeepsItsContents) {
  Builder b;
  const NodeId shared = b.dict({{"v", b.tensor(1)}, {"w", b.tensor(2)}});
  b.document.root = b.dict({{"first", shared}, {"other", b.tensor(3)}, {"second", shared}});
  EXPECT_THAT([&] { selected(b.document, "second/v"); },
              throws_error(ErrorKind::no_match, "same object as first"));
  const EditReport report = apply_edits(b.document, {.keep = {"second"}});
  EXPECT_THAT(all_paths(b.document), ElementsAre("second", "second/v", "second/w"));
  EXPECT_EQ(report.removed_nbytes, 12U);
}

TEST(Edits, AFailureChangesNothing) {
  Builder b;
  const NodeId whole = b.tensor(4, "cuda:3");
  b.document.root = b.dict({{"a", whole}, {"b", b.view(0, 1, {2}, {1})}, {"c", b.list({b.tensor(1)})}});
  const std::string before = file_bytes(b.document);
  const Edits edits{.drop = {"c/0"}, .place = {{"a", Device("cpu")}, {"b", Device("cuda:0")}}};
  EXPECT_THAT([&] { apply_edits(b.document, edits); }, throws_error(ErrorKind::unsupported, "a and b"));
  EXPECT_EQ(file_bytes(b.document), before);
}

TEST(Edits, AFunctionIsAskedOncePerRemainingStorage) {
  Builder b;
  const NodeId weights =
      b.dict({{"a", b.tensor(4, "cuda:3")}, {"b", b.view(0, 1, {2}, {1})}, {"c", b.tensor(1, "mps")}});
  b.document.root = b.dict({{"weights", weights}, {"other", b.tensor(1, "xpu:0")}});
  std::vector<std::string> asked;
  const DeviceMap map([&](const Device& saved) {
    asked.push_back(saved.str());
    return saved.type() == "cuda" ? std::optional(Device()) : std::nullopt;
  });
  apply_edits(b.document, {.map = map, .root = "weights"});
  EXPECT_THAT(asked, ElementsAre("cuda:3", "mps"));
  EXPECT_THAT(placed(b.document), ElementsAre("a cpu", "b cpu", "c mps"));
}

TEST(Edits, DevicesThatAreKeysStayApart) {
  Builder b;
  const NodeId first = add_device(b.graph, Device("cuda:0"));
  const NodeId cache = b.graph.add_container(
      Kind::dict, std::vector{first, b.tensor(1), add_device(b.graph, Device("cuda:1")), b.tensor(2)});
  b.document.root = b.dict({{"cache", cache}, {"device", first}});
  apply_edits(b.document, {.map = Device()});
  EXPECT_EQ(as_device(b.graph, b.graph.items(cache)[0]), Device("cuda:0"));
  EXPECT_EQ(as_device(b.graph, b.graph.find(b.document.root, "device")), Device());
}

TEST(Edits, ARootMayBeADottedPrefix) {
  Builder b;
  b.document.root = b.dict({{"enc.w", b.tensor(1)}, {"enc2.w", b.tensor(1)}, {"enc.b", b.tensor(1)}});
  apply_edits(b.document, {.root = "enc"});
  EXPECT_THAT(all_paths(b.document), ElementsAre("w", "b"));
}

TEST(Edits, CompactingKeepsValuesAndOverlaps) {
  Builder b;
  const StorageId big = b.graph.tensor(b.tensor(1000)).storage;
  b.document.root = b.dict({{"a", b.view(big, 10, {4}, {1})},
                            {"b", b.view(big, 12, {4}, {1})},
                            {"column", b.view(big, 100, {5, 3}, {100, 0})}});
  const std::string values = file_bytes(b.document, OutputFormat::safetensors);
  EXPECT_EQ(apply_edits(b.document, {.compact = true}).compacted_nbytes, (1000 - 6 - 5) * 4U);
  const Document reopened = open_bytes(file_bytes(b.document));
  EXPECT_EQ(file_bytes(reopened, OutputFormat::safetensors), values);
  EXPECT_EQ(reopened.storages.size(), 1U);
}

}  // namespace
}  // namespace ferry::detail
