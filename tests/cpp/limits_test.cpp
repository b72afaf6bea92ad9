// Tests what lets large inputs stay cheap, at sizes and under limits that are small.
#include <filesystem>
#include <fstream>
#include <random>

#include "base/limits.h"
#include "base/text.h"
#include "codec/pickle_reader.h"
#include "codec/pickle_writer.h"
#include "documents.h"
#include "graph/selection.h"
#include "io/sources/file_pool.h"
#include "ops/output_limits.h"
#include "ops/prune.h"
#include "ops/reroot.h"

namespace ferry::detail {
namespace {

using namespace std::string_literals;

/// Draws documents with shared containers, cycles and objects, and selectors that often match in them.
class RandomDocument {
 public:
  explicit RandomDocument(unsigned seed) : random_(seed) {
    std::vector<NodeId> made{Graph::kNone, built_.graph.add_integer(7)};
    for (int i = 0; i < 25; ++i) made.push_back(node(made));
    built_.document.root = built_.dict({{"a", pick(made)}, {"a.b", made.back()}, {"c", pick(made)}});
    if (built_.graph.is(made[5], Kind::list)) built_.graph.append(made[5], {&made.back(), 1});
  }

  [[nodiscard]] const Document& document() const { return built_.document; }

  std::string selector() {
    static const std::vector<std::string> parts{"a",  "a", "a.b", "b",  "c",   "0",   "[1]",     "\"1\"",
                                                "17", "*", "**",  "a*", "*.b", "*1*", "<state>", "<args>"};
    std::string drawn = pick(parts);
    while (random_() % 2 == 0) drawn += '/' + pick(parts);
    return drawn;
  }

  /// Returns a path of the outline with a part of it replaced by a wildcard.
  std::string glob_of(const Outline& outline) {
    std::string path = outline.path(1 + static_cast<EntryId>(random_() % (outline.size() - 1)));
    const std::size_t at = random_() % path.size();
    return path.find_first_of("<\"") != std::string::npos || path[at] == '/' ? path
                                                                             : path.replace(at, 1, "*");
  }

 private:
  template <typename T>
  T pick(const std::vector<T>& values) {
    return values[random_() % values.size()];
  }

  NodeId node(const std::vector<NodeId>& made) {
    Graph& graph = built_.graph;
    std::vector<NodeId> items(random_() % 4 == 0 ? 20 : 2);
    for (NodeId& item : items) item = random_() % items.size() < 2 ? pick(made) : made[1];
    switch (random_() % 12) {
      case 0: return built_.tensor(1);
      case 1:
      case 2:
      case 3: return built_.dict({{"a", items[0]}, {pick<std::string>({"a.b", "b", "1", "ab1"}), items[1]}});
      case 4:
      case 5:
        return graph.add_object({.callable = graph.add_global("m", "C"),
                                 .args = graph.add_container(Kind::tuple, items),
                                 .state = pick(made)});
      default: return built_.list(items);
    }
  }

  std::mt19937 random_;
  Builder built_;
};

std::vector<std::string> paths_at(const Outline& outline, std::span<const EntryId> ids) {
  std::vector<std::string> paths;
  for (const EntryId id : ids) paths.push_back(outline.path(id));
  return paths;
}

std::vector<EntryId> tops_or_none(const Outline& outline, const std::string& selector) {
  try {
    return select_tops(outline, Selector(selector));
  } catch (const Error&) {
    return {};
  }
}

TEST(SelectorSet, FindsWhatEachSelectorFindsAlone) {
  std::size_t matched = 0;
  for (unsigned seed = 0; seed < 20; ++seed) {
    RandomDocument drawn(seed);
    const Outline outline(drawn.document());
    std::vector<std::string> selectors;
    // These fill the globs that are simply tried, so that the later ones are looked up.
    for (int i = 0; i < 16 && seed % 2 == 0; ++i)
      selectors.push_back(std::string(20 + static_cast<std::size_t>(i), 'a') + "*");
    const std::size_t fillers = selectors.size();
    for (int i = 0; i < 16; ++i) selectors.push_back(i % 2 == 0 ? drawn.selector() : drawn.glob_of(outline));
    const std::vector<std::vector<EntryId>> tops = find_tops(outline, selectors);
    for (std::size_t i = fillers; i < selectors.size(); ++i) {
      EXPECT_EQ(tops[i], tops_or_none(outline, selectors[i])) << selectors[i] << " with seed " << seed;
      matched += tops[i].empty() ? 0U : 1U;
    }
  }
  EXPECT_GT(matched, 150U);
}

/// Returns all that a listing and an edit take from an outline.
std::vector<std::string> findings(const Outline& outline, const Edits& edits) {
  std::vector<std::string> found;
  const std::vector<bool> kept = select_subtrees(outline, edits.keep);
  const std::vector<bool> removals = choose_removals(outline, edits);
  for (EntryId id = 0; id < outline.size(); ++id) {
    if (outline.is_tensor(id)) found.push_back(text("tensor {} {}", outline.path(id), bool{kept[id]}));
    if (!removals[id]) continue;
    found.push_back("remove " + outline.path(id));
    if (outline[id].segment.text == "args")
      std::ranges::move(paths_at(outline, outline.children(id)), std::back_inserter(found));
  }
  return found;
}

TEST(Outline, AFocusChangesNoFinding) {
  std::size_t folded = 0;
  for (unsigned seed = 0; seed < 150; ++seed) {
    RandomDocument drawn(seed);
    const Outline whole(drawn.document());
    Edits edits;
    Focus focus{.complete_up_to = 0};
    for (int i = 0; i < 3; ++i) {
      const std::string selector = i == 0 ? drawn.glob_of(whole) : drawn.selector();
      if (!selects_anything(whole, Selector(selector))) continue;
      ((seed + unsigned(i)) % 2 == 0 ? edits.keep : edits.drop)
          .push_back(focus.selectors.emplace_back(selector));
    }
    const Outline focused(drawn.document(), focus);
    EXPECT_EQ(findings(focused, edits), findings(whole, edits)) << "seed " << seed;
    folded += focused.size() < whole.size() ? 1U : 0U;
  }
  EXPECT_GT(folded, 50U);
}

TEST(Outline, PlainDataTakesNoEntries) {
  Builder built;
  std::vector<NodeId> steps(100);
  for (NodeId& step : steps) step = built.list({built.graph.add_real(1), Graph::kTrue});
  steps[50] = built.tensor(1);
  const NodeId settings = built.dict({{"inner", built.list({Graph::kNone})}});
  built.document.root =
      built.dict({{"replay", built.list(steps)}, {"first", settings}, {"second", settings}});
  const Outline focused(built.document, {.complete_up_to = 0});
  EXPECT_THAT(paths_at(focused, std::vector<EntryId>{1, 2, 3, 4}),
              ::testing::ElementsAre("replay", "replay/50", "first", "second"));
  EXPECT_EQ(focused.size(), 5U);

  const Outline rooted(built.document, {.root = "second/inner", .complete_up_to = 0});
  EXPECT_EQ(rooted.path(choose_root(rooted, "second/inner", std::vector<bool>(rooted.size())).entry),
            "first/inner");
}

NodeId read_limited(Graph& graph, const std::string& pickle, const PickleOptions& options) {
  const SourcePtr source = memory_source("test.pt", pickle);
  Cursor cursor(*source, "test.pt");
  return read_pickle(cursor, graph, options);
}

TEST(PickleLimits, TheWriterTheScanAndTheReaderCountAlike) {
  Builder built;
  Graph& graph = built.graph;
  std::vector<NodeId> items;
  for (int i = 0; i < 700; ++i) {
    items.insert(items.end(),
                 {graph.add_tuple({graph.add_integer(std::int64_t{i} * i * i * i), graph.add_real(i)}),
                  graph.add_bytes(Kind::bytes, "\xff\0 bytes"s), graph.add_global("m", "A.B")});
  }
  PickleWriter writer(graph, "test.pt");
  const std::string pickle = writer.write(built.list(items));
  const std::uint64_t opcodes = writer.counts().opcodes;
  const SourcePtr source = memory_source("test.pt", pickle);
  Cursor cursor(*source, "test.pt");
  EXPECT_EQ(scan_pickle(cursor, {.opcodes = opcodes}), opcodes);
  EXPECT_EQ(graph.items(read_limited(graph, pickle, {.limits = {.opcodes = opcodes}})).size(), items.size());
  EXPECT_THAT([&] { read_limited(graph, pickle, {.limits = {.opcodes = opcodes - 1}}); },
              throws_error(ErrorKind::limit, "opcodes"));
  EXPECT_THAT([&] { read_limited(graph, pickle, {.limits = {.held_bytes = 1000}}); },
              throws_error(ErrorKind::limit, "larger than"));
}

TEST(PickleLimits, TextForAnotherEncodingStaysText) {
  for (const std::size_t size : {10U, 2000U}) {
    std::string pickle = "\x80\2c_codecs\nencode\nX";
    pickle += {static_cast<char>(size & 255U), static_cast<char>(size >> 8U), '\0', '\0'};
    const std::string content = std::string(size - 2, 'a') + "\xc3\xa9";
    Graph graph;
    const NodeId call =
        read_limited(graph, pickle + content + "Vutf-16\n\x86R.", {.leaves_large_bytes = true});
    ASSERT_TRUE(graph.is_call(call, "_codecs", "encode"));
    EXPECT_TRUE(graph.is_string(graph.items(graph.object(call).args)[0], content));
  }
}

TEST(OutputLimits, WarnOfWhatTheReaderRefuses) {
  Builder built;
  built.document.root = built.list({built.tensor(2)});
  for (const OutputFormat format : {OutputFormat::torch, OutputFormat::pickle}) {
    OutputPlan plan = plan_output(built.document, format);
    EXPECT_GT(plan.pickle.opcodes, 10U);
    plan.pickle.opcodes = kMaxOpcodes;
    EXPECT_FALSE(warning_of_limits(built.document, plan, format, 0));
    EXPECT_THAT(warning_of_limits(built.document, plan, format, 1000).value_or(""),
                ::testing::HasSubstr("compressed size"));
    ++plan.pickle.opcodes;
    EXPECT_THAT(warning_of_limits(built.document, plan, format, 0).value_or(""),
                ::testing::HasSubstr("1,000,000,000 opcodes"));
  }
}

TEST(FilePool, ReopensAFileUnlessItHasChanged) {
  const std::filesystem::path folder =
      std::filesystem::path(::testing::TempDir()) / text("pool-{}", std::random_device()());
  std::filesystem::create_directory(folder);
  std::vector<SourcePtr> files;
  {
    const FilePool pool;
    for (std::size_t i = 0; i < FilePool::kOpenFiles + 3; ++i) {
      std::ofstream(folder / std::to_string(i)) << "file " << i;
      files.push_back(pool.open(folder / std::to_string(i)));
    }
  }
  std::ofstream(folder / "new") << "FILE 1";
  std::filesystem::rename(folder / "new", folder / "1");
  std::filesystem::remove(folder / "2");
  EXPECT_EQ(read_string(*files[0], 0, 6), "file 0");
  for (const SourcePtr& file : {files[1], files[2]}) {
    EXPECT_THAT([&] { static_cast<void>(read_string(*file, 0, 6)); },
                throws_error(ErrorKind::damaged, "was changed or removed"));
  }
  std::filesystem::remove_all(folder);
}

}  // namespace
}  // namespace ferry::detail
