#include "load/state_match.h"

#include <algorithm>
#include <map>
#include <unordered_map>
#include <unordered_set>

#include "base/fail.h"
#include "graph/outline.h"
#include "graph/values.h"

namespace ferry::detail {
namespace {

using Keys = std::unordered_set<std::string_view>;

/// Returns each leading part of `key`, up to a dot, whose removal leaves one of the `known` keys.
std::vector<std::string_view> removable_prefixes(std::string_view key, const Keys& known) {
  std::vector<std::string_view> prefixes;
  for (std::size_t dot = key.find('.'); dot != std::string_view::npos; dot = key.find('.', dot + 1)) {
    if (known.contains(key.substr(dot + 1))) prefixes.push_back(key.substr(0, dot));
  }
  return prefixes;
}

/// Returns the candidate that was counted more than `out_of / 2` times, if there is one.
std::optional<std::string> most_frequent(const std::map<std::string, std::size_t>& counts,
                                         std::size_t out_of) {
  const auto best = std::ranges::max_element(counts, {}, [](const auto& pair) { return pair.second; });
  return best != counts.end() && 2 * best->second > out_of ? std::optional(best->first) : std::nullopt;
}

/// Returns the path in the file that holds most of the `missing` keys, if there is one.
std::optional<std::string> likely_root(const Document& document, const Keys& missing,
                                       const StateOrigin& origin) {
  const Outline outline(document, {});
  std::map<std::string, std::size_t> roots;
  for (EntryId id = 1; id < outline.size(); ++id) {
    const Entry& entry = outline[id];
    if (!outline.is_tensor(id) || entry.segment.type != Segment::Type::name) continue;
    StateOrigin holder = origin;
    if (entry.parent != 0) {
      const std::string path = origin.path_prefix + outline.path(entry.parent);
      if (missing.contains(entry.segment.text)) ++roots[path];
      holder = {path + '/'};
    }
    for (const std::string_view prefix : removable_prefixes(entry.segment.text, missing))
      ++roots[holder.root_of(prefix)];
  }
  return most_frequent(roots, missing.size());
}

/// Returns the option that selects `path`, as source text. Both languages escape strings in the same way.
std::string root_argument(std::string_view path, ApiLanguage language) {
  std::string argument = language == ApiLanguage::cpp ? ".root = \"" : "root=\"";
  for (const char c : path) {
    if (c == '"' || c == '\\') argument += '\\';
    argument += c;
  }
  return argument + '"';
}

/// Returns the remedy for keys that differ. Usually the state dict lies deeper in the file, or one side was
/// wrapped, as by DataParallel.
std::string likely_fix(const Document& document, const StateMatch& match, const StateOrigin& origin,
                       ApiLanguage language) {
  if (const auto path = likely_root(document, Keys(match.missing.begin(), match.missing.end()), origin))
    return text("The module's keys are under {} in the file: pass {}.", *path,
                root_argument(*path, language));
  const Keys unexpected(match.unexpected.begin(), match.unexpected.end());
  std::map<std::string, std::size_t> wrappers;
  for (const std::string& key : match.missing) {
    for (const std::string_view prefix : removable_prefixes(key, unexpected)) ++wrappers[escaped(prefix)];
  }
  if (const std::optional<std::string> child = most_frequent(wrappers, unexpected.size())) {
    return text(
        "The module's keys have the prefix \"{0}.\" and the file's do not: load into its submodule {0}.",
        *child);
  }
  if (match.unexpected.empty() && !origin.left_behind.empty()) {
    return text(
        "The file is a program with weights that have no key, as after freezing or quantizing: {}.\n"
        "Load a file from before that step, or pass {} to load only the keys that both have.",
        listed(origin.left_behind, 3), non_strict_argument(language));
  }
  return text(
      "Build the module as it was when the file was saved, or pass {} to load only the keys that both have.",
      non_strict_argument(language));
}

std::string section(std::string_view title, const std::vector<std::string>& lines) {
  if (lines.empty()) return {};
  std::string out = text("{} ({}):\n", title, lines.size());
  for (const std::string& line : lines) out += text("  {}\n", escaped(line));
  return out;
}

/// Returns the reason why `node` cannot fill a tensor of any shape, if there is one.
std::optional<std::string> value_problem(const Document& document, NodeId node) {
  const Graph& graph = document.graph;
  if (!graph.is(node, Kind::tensor))
    return text("of type {} in the file, but a tensor in the module", type_name(graph, node));
  const StorageId storage = graph.tensor(node).storage;
  if (graph.tensor(node).kind == TensorKind::meta ||
      (storage != kNoStorage && document.storages[storage].device.is_meta()))
    return "a meta tensor in the file, which has no values";
  return std::nullopt;
}

std::optional<std::string> shape_problem(Dims found, const std::vector<std::int64_t>& shape) {
  // Before PyTorch 0.4 a scalar had the shape [1].
  if (std::ranges::equal(found, shape) || (shape.empty() && found.size() == 1 && found[0] == 1))
    return std::nullopt;
  return text("{} in the file, but {} in the module", shape_text(found), shape_text(shape));
}

/// Sorts the slots that have no value into the missing ones and those that the caller `left_out`. What holds
/// for one key of a tied tensor holds for the others.
void find_missing(std::span<const StateSlot> slots, const Keys& left_out, StateMatch& match) {
  std::unordered_set<std::uint64_t> filled_ties;
  std::unordered_set<std::uint64_t> skipped_ties;
  for (std::size_t i = 0; i < slots.size(); ++i) {
    if (slots[i].tie == 0) continue;
    if (match.values[i] != kNoNode) filled_ties.insert(slots[i].tie);
    if (left_out.contains(slots[i].key)) skipped_ties.insert(slots[i].tie);
  }
  for (std::size_t i = 0; i < slots.size(); ++i) {
    const StateSlot& slot = slots[i];
    if (match.values[i] != kNoNode || slot.optional || is_batch_counter(slot.key) ||
        filled_ties.contains(slot.tie))
      continue;
    const bool is_skipped = left_out.contains(slot.key) || skipped_ties.contains(slot.tie);
    (is_skipped ? match.skipped : match.missing).push_back(slot.key);
  }
}

StateMatch pair_keys(const Document& document, std::span<const StateSlot> slots, ApiLanguage language) {
  const Graph& graph = document.graph;
  const NodeId dict = graph.mapping(document.root);
  if (dict == kNoNode && !graph.is_call(document.root, "collections", "OrderedDict")) {
    fail(ErrorKind::mismatch,
         text("{} holds an object of type {}, not a state dict.", document.name,
              type_name(graph, document.root)),
         text("Choose a dict of tensors within it with {}, or load the whole object.",
              language == ApiLanguage::cpp ? ".root" : "root="));
  }
  std::unordered_map<std::string_view, std::size_t> positions;
  for (std::size_t i = 0; i < slots.size(); ++i) positions.emplace(slots[i].key, i);
  StateMatch match{std::vector(slots.size(), kNoNode), {}, {}};
  const std::span<const NodeId> pairs = dict == kNoNode ? std::span<const NodeId>() : graph.items(dict);
  for (std::size_t i = 0; i < pairs.size(); i += 2) {
    const bool named = graph.is(pairs[i], Kind::string);
    if (const auto found = named ? positions.find(graph.bytes(pairs[i])) : positions.end();
        found != positions.end()) {
      match.values[found->second] = pairs[i + 1];
    } else {
      match.unexpected.push_back(named ? std::string(graph.bytes(pairs[i])) : text("<key {}>", i / 2));
    }
  }
  return match;
}

}  // namespace

std::string_view attribute_name(std::string_view key) { return key.substr(key.rfind('.') + 1); }

bool is_batch_counter(std::string_view key) { return attribute_name(key) == "num_batches_tracked"; }

StateMatch match_state(const Document& document, std::span<const StateSlot> slots, bool strict,
                       const StateOrigin& origin, ApiLanguage language) {
  StateMatch match = pair_keys(document, slots, language);
  Keys left_out(origin.dropped.begin(), origin.dropped.end());
  std::vector<std::string> wrong_shapes;
  bool could_skip = language == ApiLanguage::python;
  for (std::size_t i = 0; i < slots.size(); ++i) {
    const StateSlot& slot = slots[i];
    if (match.values[i] == kNoNode || !slot.shape) continue;
    if (const auto problem = value_problem(document, match.values[i])) {
      wrong_shapes.push_back(text("{}: {}", slot.key, *problem));
      could_skip = false;
    } else if (const auto shapes = shape_problem(document.graph.tensor(match.values[i]).shape, *slot.shape)) {
      if (slot.skips_mismatched) {
        match.mismatched.emplace_back(slot.key, *shapes);
        match.values[i] = kNoNode;
        left_out.insert(slot.key);
      } else {
        wrong_shapes.push_back(text("{}: {}", slot.key, *shapes));
      }
    }
  }
  find_missing(slots, left_out, match);
  const bool keys_differ = strict && !(match.missing.empty() && match.unexpected.empty());
  if (wrong_shapes.empty() && !keys_differ) return match;
  std::string details = section("Wrong shapes", wrong_shapes);
  if (keys_differ)
    details +=
        section("Missing from the file", match.missing) + section("Not in the module", match.unexpected);
  details += keys_differ ? likely_fix(document, match, origin, language)
                         : "Build the module with the sizes that it had when the file was saved.";
  if (could_skip && !wrong_shapes.empty())
    details += "\nFor a new head, pass mismatched=\"skip\" to load only the tensors whose shapes agree.";
  fail(ErrorKind::mismatch, text("{} does not fit the module, which is unchanged.", document.name), details);
}

}  // namespace ferry::detail
