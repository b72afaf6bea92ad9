#include <filesystem>
#include <random>

#include "base/big_integer.h"
#include "codec/pickle_reader.h"
#include "codec/pickle_writer.h"
#include "documents.h"
#include "inventory/inventory.h"

namespace ferry::detail {
namespace {

using namespace std::string_view_literals;
using ::testing::ElementsAre;

NodeId unpickle(Graph& graph, std::string_view bytes) {
  const SourcePtr source = memory_source("test.pt", std::string(bytes));
  Cursor cursor(*source, "test.pt");
  return read_pickle(cursor, graph);
}

TEST(BigInteger, DecimalRoundTrips) {
  for (const std::string number :
       {"0", "-1", "255", "-128", "9223372036854775808", "-340282366920938463463374607431768211456"}) {
    const std::string bytes = big_integer_from_decimal(number).value_or("");
    EXPECT_EQ(big_integer_to_decimal(trim_big_integer(bytes)), number);
  }
  EXPECT_EQ(small_integer("\x00\xff"sv), -256);
  EXPECT_FALSE(big_integer_from_decimal("12x"));
}

TEST(Pickle, ReadsTheTextProtocol) {
  Graph graph;
  const NodeId root = unpickle(graph, "(I01\nL-7L\nF0.5\nS'a\\x41\\n'\nV\\u00e9\nt.");
  const std::span<const NodeId> items = graph.items(root);
  ASSERT_EQ(items.size(), 5U);
  EXPECT_EQ(items[0], Graph::kTrue);
  EXPECT_EQ(graph.integer(items[1]), -7);
  EXPECT_EQ(graph.real(items[2]), 0.5);
  EXPECT_EQ(graph.bytes(items[3]), "aA\n");
  EXPECT_EQ(graph.bytes(items[4]), "é");
}

TEST(Pickle, TheLastValueOfARepeatedKeyWins) {
  Graph graph;
  const NodeId root = unpickle(graph, "(Va\nI1\nVb\nI2\nVa\nI3\nd.");
  EXPECT_EQ(graph.items(root).size(), 4U);
  EXPECT_EQ(graph.integer(graph.find(root, "a")), 3);
}

TEST(Pickle, ACycleThroughATupleKeepsItsIdentity) {
  Graph graph;
  const NodeId list = graph.add_container(Kind::list);
  const NodeId tuple = graph.add_tuple({list});
  graph.append(list, {&tuple, 1});
  Graph read;
  const NodeId root = unpickle(read, PickleWriter(graph, "test.pt").write(tuple));
  EXPECT_THAT(read.items(read.items(root)[0]).front(), root);
}

TEST(Pickle, DepthCostsNoStack) {
  constexpr std::size_t kDepth = 200'000;
  const std::string deep = "\x80\x02" + std::string(kDepth, ']') + std::string(kDepth - 1, 'a') + '.';
  const Document document = open_bytes(deep);
  Graph read;
  NodeId node = unpickle(read, PickleWriter(document.graph, "test.pt").write(document.root));
  std::size_t depth = 1;
  for (; !read.items(node).empty(); ++depth) node = read.items(node).front();
  EXPECT_EQ(depth, kDepth);
  EXPECT_THAT([&] { Outline{document}; }, throws_error(ErrorKind::limit, "nested"));
}

TEST(Pickle, RefusesToAlterAFunction) {
  EXPECT_THAT(
      [] {
        open_bytes(
            "\x80\x02"
            "ctorch._utils\n_rebuild_tensor_v2\n}b.");
      },
      throws_error(ErrorKind::unsafe, "_rebuild_tensor_v2"));
}

TEST(Pickle, ComparesADeclaredSizeWithTheFileFirst) {
  EXPECT_THAT([] { open_bytes("\x80\x04\x8e\xff\xff\xff\xff\xff\xff\xff\x7f"); },
              throws_error(ErrorKind::damaged, "truncated"));
}

TEST(Pickle, AnObjectsPartsAllHavePaths) {
  const Document document = open_bytes(
      "\x80\x02"
      "cm\nC\nK\x01\x85RVkey\nK\x02s}Vattribute\nK\x03sb.");
  EXPECT_THAT(all_paths(open_bytes(file_bytes(document))),
              ElementsAre("<args>", "<args>/0", "key", "attribute"));
}

TEST(TorchZip, AViewBeyondItsStorageIsRefused) {
  Builder b;
  b.document.root = b.view(b.graph.tensor(b.tensor(4)).storage, 2, {3}, {1});
  EXPECT_THAT([&] { open_bytes(file_bytes(b.document)); },
              throws_error(ErrorKind::damaged, "beyond its storage of 16 bytes"));
  b.document.root = b.view(0, 0, {1LL << 40, 1LL << 40}, {0, 0});
  EXPECT_THAT([&] { open_bytes(file_bytes(b.document)); },
              throws_error(ErrorKind::damaged, "impossible shape"));
}

TEST(TorchZip, KeepsRecordsThatSomeoneAdded) {
  Builder b;
  b.document.root = b.tensor(2);
  b.document.attachments.push_back(
      {"notes.txt", {.source = memory_source("notes", "hello"), .stored_size = 5}});
  const std::string once = file_bytes(b.document);
  EXPECT_EQ(open_bytes(once).attachments.at(0).name, "notes.txt");
  EXPECT_EQ(file_bytes(open_bytes(once)), once);
}

/// What `ferry edit` would write, or nothing if it reports an error.
std::optional<std::string> rewritten(std::string_view bytes) {
  try {
    const Document document = open_bytes(bytes);
    static_cast<void>(make_inventory(document));
    return file_bytes(document);
  } catch (const Error&) {
    return std::nullopt;
  }
}

TEST(TorchZip, NoCutOrFlippedByteChangesAValueSilently) {
  Builder b;
  b.document.root =
      b.dict({{"a", b.tensor(3, "cuda:3")}, {"b", b.list({b.tensor(2), b.graph.add_real(0.5)})}});
  const std::string good = file_bytes(b.document);
  for (std::size_t i = 0; i < good.size(); ++i) {
    EXPECT_FALSE(rewritten(std::string_view(good).substr(0, i))) << "cut at " << i;
    std::string flipped = good;
    flipped[i] = static_cast<char>(flipped[i] ^ 0x10);
    EXPECT_EQ(rewritten(flipped).value_or(good), good) << "flipped at " << i;
  }
}

TEST(Formats, DamageGivesAnErrorOrAFileThatOpens) {
  std::mt19937 random(1);
  std::size_t files = 0;
  for (const auto& entry : std::filesystem::directory_iterator(FERRY_FIXTURES)) {
    if (!entry.is_regular_file() || entry.path().extension() == ".md") continue;
    ++files;
    const std::string good = read_string(*open_file(entry.path()), 0, entry.file_size());
    for (int trial = 0; trial < 200; ++trial) {
      std::string damaged = good;
      damaged[random() % damaged.size()] = static_cast<char>(random());
      if (const std::optional<std::string> output = rewritten(damaged)) {
        EXPECT_TRUE(rewritten(*output)) << entry.path() << " trial " << trial;
      }
    }
  }
  EXPECT_GT(files, 10U);
}

}  // namespace
}  // namespace ferry::detail
