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

/// Counts each leading part of `key`, up to a dot, whose removal leaves one of `known`.
void count_prefixes(std::string_view key, const Keys& known, const std::string& lead,
                    std::map<std::string, std::size_t>& counts) {
  for (std::size_t dot = key.find('.'); dot != std::string_view::npos; dot = key.find('.', dot + 1)) {
    if (!known.contains(key.substr(dot + 1))) continue;
    std::string path = lead;
    append_segment(path, Segment::name(key.substr(0, dot)));
    ++counts[path];
  }
}

std::optional<std::string> most_frequent(const std::map<std::string, std::size_t>& counts,
                                         std::size_t out_of) {
  const auto best = std::ranges::max_element(counts, {}, [](const auto& pair) { return pair.second; });
  return best != counts.end() && 2 * best->second > out_of ? std::optional(best->first) : std::nullopt;
}

/// The usual causes: the state dict lies deeper in the file, or one side was wrapped, as by DataParallel.
std::string likely_fix(const Document& document, const StateMatch& match, std::string_view lead,
                       ApiLanguage language) {
  const Keys missing(match.missing.begin(), match.missing.end());
  const std::string base = escaped(lead);
  const Outline outline(document);
  std::map<std::string, std::size_t> roots;
  for (EntryId id = 1; id < outline.size(); ++id) {
    const Entry& entry = outline[id];
    if (!outline.is_tensor(id) || entry.segment.type != Segment::Type::name) continue;
    const std::string holder = entry.parent == 0 ? base : base + outline.path(entry.parent) + '/';
    if (entry.parent != 0 && missing.contains(entry.segment.text))
      ++roots[holder.substr(0, holder.size() - 1)];
    count_prefixes(entry.segment.text, missing, holder, roots);
  }
  if (const std::optional<std::string> path = most_frequent(roots, missing.size())) {
    return text("The module's keys are under {0} in the file: pass {1}\"{0}\".", *path,
                language == ApiLanguage::cpp ? ".root = " : "root=");
  }
  const Keys unexpected(match.unexpected.begin(), match.unexpected.end());
  std::map<std::string, std::size_t> wrappers;
  for (const std::string& key : match.missing) count_prefixes(key, unexpected, "", wrappers);
  if (const std::optional<std::string> child = most_frequent(wrappers, unexpected.size())) {
    return text(
        "The module's keys have the prefix \"{0}.\" and the file's do not: load into its submodule {0}.",
        *child);
  }
  return text(
      "Build the module as it was when the file was saved, or pass {} to load only the keys that both have.",
      language == ApiLanguage::cpp ? ".strict = false" : "strict=False");
}

std::string section(std::string_view title, const std::vector<std::string>& lines) {
  if (lines.empty()) return {};
  std::string out = text("{} ({}):\n", title, lines.size());
  for (const std::string& line : lines) out += text("  {}\n", escaped(line));
  return out;
}

/// Why `node` cannot fill a slot that needs a tensor, or nothing.
std::optional<std::string> misfit(const Graph& graph, NodeId node, const std::vector<std::int64_t>& shape) {
  if (!graph.is(node, Kind::tensor))
    return text("of type {} in the file, but a tensor in the module", type_name(graph, node));
  const Dims found = graph.tensor(node).shape;
  if (graph.tensor(node).kind == TensorKind::meta) return "a meta tensor in the file, which has no values";
  // Before PyTorch 0.4 a scalar had the shape [1].
  if (std::ranges::equal(found, shape) || (shape.empty() && found.size() == 1 && found[0] == 1))
    return std::nullopt;
  return text("{} in the file, but {} in the module", shape_text(found), shape_text(shape));
}

StateMatch pair_keys(const Document& document, std::span<const StateSlot> slots) {
  const Graph& graph = document.graph;
  const NodeId dict = graph.mapping(document.root);
  if (dict == kNoNode && !graph.is_call(document.root, "collections", "OrderedDict")) {
    fail(ErrorKind::mismatch,
         text("{} holds an object of type {}, not a state dict.", document.name,
              type_name(graph, document.root)),
         "Choose a dict of tensors within it with root=, or load the whole object.");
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

StateMatch match_state(const Document& document, std::span<const StateSlot> slots, bool strict,
                       std::string_view lead, ApiLanguage language) {
  StateMatch match = pair_keys(document, slots);
  std::unordered_set<std::uint64_t> filled_ties;
  std::vector<std::string> misfits;
  for (std::size_t i = 0; i < slots.size(); ++i) {
    const StateSlot& slot = slots[i];
    if (match.values[i] == kNoNode) continue;
    if (slot.tie != 0) filled_ties.insert(slot.tie);
    if (const auto why = slot.shape ? misfit(document.graph, match.values[i], *slot.shape) : std::nullopt) {
      misfits.push_back(text("{}: {}", slot.key, *why));
    }
  }
  for (std::size_t i = 0; i < slots.size(); ++i) {
    const StateSlot& slot = slots[i];
    if (match.values[i] == kNoNode && !slot.optional && !filled_ties.contains(slot.tie))
      match.missing.push_back(slot.key);
  }
  const bool keys_differ = strict && !(match.missing.empty() && match.unexpected.empty());
  if (misfits.empty() && !keys_differ) return match;
  std::string details = section("Wrong shapes", misfits);
  if (keys_differ)
    details +=
        section("Missing from the file", match.missing) + section("Not in the module", match.unexpected);
  fail(ErrorKind::mismatch, text("{} does not fit the module, which is unchanged.", document.name),
       details + (keys_differ ? likely_fix(document, match, lead, language)
                              : "Build the module with the sizes that it had when the file was saved."));
}

}  // namespace ferry::detail
