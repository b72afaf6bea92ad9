#include "ops/rename.h"

#include <map>
#include <unordered_map>

#include "base/fail.h"
#include "codec/pickle_text.h"
#include "graph/children.h"
#include "graph/selection.h"
#include "ops/key_rules.h"

namespace ferry::detail {
namespace {

/// Holds the rules for the keys of one dict, and the entry that owns that dict.
struct Renaming : KeyRules {
  EntryId owner = 0;
};

using Renamings = std::map<NodeId, Renaming>;

Renaming& renaming_of(const Entry& entry, Renamings& renamings) {
  return renamings.try_emplace(entry.container, Renaming{{}, entry.parent}).first->second;
}

/// A key that is not UTF-8 would make a file that nothing can open.
std::string_view require_text(std::string_view typed) {
  if (is_pickle_utf8(typed)) return typed;
  fail(ErrorKind::argument, text("'{}' is not UTF-8 text, as every key is.", escaped(typed)),
       "Set the terminal's encoding to UTF-8, and type it again.");
}

/// Returns the text around each `*` of NEW in a rule OLD=NEW. NEW is one key, which may follow the same
/// leading segments as OLD has.
std::vector<std::string> new_literals(const Selector& selector, const std::string& typed) {
  const Selector target(typed);
  const auto leading = [](std::string_view path) { return path.substr(0, path.rfind('/') + 1); };
  const std::string cause =
      text("'{}' cannot be the new name of '{}'.", escaped(typed), escaped(selector.text()));
  if (!target.dotted_prefix() || (target.size() > 1 && leading(typed) != leading(selector.text()))) {
    fail(ErrorKind::argument, cause,
         "A key is renamed within its dict, as in state_dict/encoder=backbone. Put \"quotes\" around a name "
         "that holds / or *.");
  }
  if (selector.dotted_prefix() && selector.last_literals().size() != target.last_literals().size()) {
    fail(ErrorKind::argument, cause,
         "The new name needs one * for each wildcard in the old key, as in "
         "'layers.*.attn=blocks.*.attention'. "
         "Put \"quotes\" around a name that holds * itself.");
  }
  for (const std::string& literal : target.last_literals()) require_text(literal);
  return target.last_literals();
}

void add_rule(const Outline& input, const std::pair<std::string, std::string>& rule,
              std::span<const EntryId> tops, Renamings& renamings) {
  const Selector selector(rule.first);
  const std::vector<std::string> literals = new_literals(selector, rule.second);
  const std::optional<std::string_view> old = selector.dotted_prefix();
  if (tops.empty()) fail_no_match(input, selector);
  for (const EntryId id : tops) {
    const Entry& entry = input[id];
    const bool is_key = (entry.slot == Entry::Slot::value || entry.slot == Entry::Slot::attribute) &&
                        entry.segment.type == Segment::Type::name;
    if (!old || !is_key) {
      fail(ErrorKind::argument,
           text("'{}' does not end in a name that can be replaced, at {}.", escaped(rule.first),
                input.path(id)),
           "End it with a string key, or with the part of keys before a dot.");
    }
    // The keys of `_metadata` are renamed with their state dict.
    if (input[entry.parent].segment.is_name("_metadata")) continue;
    if (selector.ends_with_wildcard()) {
      if (!entry.is_state_dict_metadata())
        renaming_of(entry, renamings).patterns.emplace(selector.last_literals(), literals);
    } else if (renaming_of(entry, renamings)
                   .stems.try_emplace(std::string(*old), literals[0])
                   .first->second != literals[0]) {
      fail(ErrorKind::argument, text("{} is given two new names.", input.path(id)), "Give it one.");
    }
  }
}

/// Plans to strip `prefix` in every dict that holds a tensor under a key with that prefix.
void add_prefix(const Outline& input, std::string_view prefix, Renamings& renamings) {
  require_text(prefix);
  bool found = false;
  std::vector<std::string> examples;
  for (EntryId id = 1; id < input.size(); ++id) {
    const Entry& entry = input[id];
    if (!input.is_tensor(id) || entry.slot != Entry::Slot::value) continue;
    if (examples.size() < 3) examples.push_back(input.path(id));
    if (entry.segment.type != Segment::Type::name || !entry.segment.text.starts_with(prefix)) continue;
    if (entry.segment.text.substr(prefix.size()).starts_with('.')) {
      fail(ErrorKind::argument,
           text("stripping '{}' would leave {} starting with a dot.", escaped(prefix), input.path(id)),
           text("Did you mean '{}.'?", escaped(prefix)));
    }
    renaming_of(entry, renamings).prefix = prefix;
    found = true;
  }
  if (found) return;
  fail(ErrorKind::no_match,
       text("no key of a tensor in {} starts with '{}'.", input.document().name, escaped(prefix)),
       examples.empty() ? "It holds no dict of tensors."
                        : text("Its first tensors are {}.", listed(examples)));
}

std::size_t rename_dict(Graph& graph, const Outline& input, NodeId dict, const Renaming& renaming,
                        Transaction& transaction) {
  std::vector<NodeId> pairs(graph.items(dict).begin(), graph.items(dict).end());
  std::unordered_map<std::string, std::string_view> origins;
  std::size_t renamed = 0;
  for (std::size_t i = 0; i < pairs.size(); i += 2) {
    if (!graph.is(pairs[i], Kind::string)) continue;
    const std::string_view old = graph.bytes(pairs[i]);
    const auto [origin, is_free] = origins.try_emplace(renaming.apply(old), old);
    if (!is_free) {
      fail(ErrorKind::unsupported,
           text("renaming would collide: {} and {} in {} of {} would both be {}.", escaped(origin->second),
                escaped(old), input.path(renaming.owner), input.document().name, escaped(origin->first)),
           "Choose another name, or drop or rename one of them too.");
    }
    if (origin->first == old) continue;
    pairs[i] = graph.add_string(origin->first);
    ++renamed;
  }
  transaction.assign_items(graph, dict, pairs);
  return renamed;
}

/// Renames the keys of `_metadata`. If a new name is already taken, the renamed module wins. That happens
/// when stripping a wrapper's prefix gives its module the root's empty name.
void rename_modules(Graph& graph, NodeId dict, const Renaming& renaming, Transaction& transaction) {
  std::vector<NodeId> pairs;
  std::unordered_map<std::string, std::size_t> positions;
  const std::span<const NodeId> old = graph.items(dict);
  for (std::size_t i = 0; i < old.size(); i += 2) {
    if (!graph.is(old[i], Kind::string)) return;
    const auto [place, is_new] =
        positions.try_emplace(renaming.apply_to_module(graph.bytes(old[i])), pairs.size());
    if (is_new) pairs.insert(pairs.end(), {graph.add_string(place->first), old[i + 1]});
    if (place->first != graph.bytes(old[i])) pairs[place->second + 1] = old[i + 1];
  }
  transaction.assign_items(graph, dict, pairs);
}

/// Keeps only the keys that start with `prefix`. With `by_module`, the key that equals `prefix` without its
/// final dot is kept too.
void keep_under(Graph& graph, NodeId dict, std::string_view prefix, bool by_module,
                Transaction& transaction) {
  std::vector<NodeId> kept;
  const std::span<const NodeId> pairs = graph.items(dict);
  for (std::size_t i = 0; i < pairs.size(); i += 2) {
    if (graph.is(pairs[i], Kind::string) &&
        text("{}{}", graph.bytes(pairs[i]), by_module ? "." : "").starts_with(prefix))
      kept.insert(kept.end(), {pairs[i], pairs[i + 1]});
  }
  transaction.assign_items(graph, dict, kept);
}

/// Updates a root that is a dotted prefix to its new name. The root refers to the keys before renaming, so
/// the keys outside it are removed first. Otherwise a new name could bring one of them under the prefix.
void follow_root(Graph& graph, const Outline& input, const Renamings& renamings, RootChoice& root,
                 Transaction& transaction) {
  const NodeId owner = input[root.entry].node;
  const auto found = renamings.find(graph.mapping(owner));
  if (root.prefix.empty() || found == renamings.end()) return;
  keep_under(graph, found->first, root.prefix, false, transaction);
  if (graph.is(owner, Kind::object)) {
    const NodeId metadata = graph.mapping(graph.find(graph.object(owner).state, "_metadata"));
    if (metadata != kNoNode) keep_under(graph, metadata, root.prefix, true, transaction);
  }
  root.prefix = found->second.apply_to_prefix(root.prefix);
}

}  // namespace

void rename_keys(Document& document, const Outline& input, const Edits& edits,
                 std::optional<RootChoice>& root, Transaction& transaction, EditReport& report) {
  Renamings renamings;
  std::vector<std::string> selectors;
  selectors.reserve(edits.rename.size());
  for (const auto& rule : edits.rename) selectors.push_back(rule.first);
  const std::vector<std::vector<EntryId>> tops = find_tops(input, selectors);
  for (std::size_t i = 0; i < tops.size(); ++i) add_rule(input, edits.rename[i], tops[i], renamings);
  if (edits.strip_prefix) {
    if (edits.strip_prefix->empty())
      fail(ErrorKind::argument, "the prefix to strip is empty.", "Give one such as module.");
    add_prefix(input, *edits.strip_prefix, renamings);
  }
  Graph& graph = document.graph;
  if (root) follow_root(graph, input, renamings, *root, transaction);
  for (const auto& [dict, renaming] : renamings) {
    report.renamed_keys += rename_dict(graph, input, dict, renaming, transaction);
    const NodeId owner = input[renaming.owner].node;
    if (!graph.is(owner, Kind::object) || graph.object(owner).pairs != dict) continue;
    const NodeId state = graph.object(owner).state;
    if (const NodeId metadata = graph.mapping(graph.find(state, "_metadata")); metadata != kNoNode) {
      rename_modules(graph, metadata, renaming, transaction);
      continue;
    }
    // A dict with attribute access also holds each value as an attribute, which is renamed too.
    for (const NodeId attributes : attribute_dicts(graph, state)) {
      if (!renamings.contains(attributes)) rename_dict(graph, input, attributes, renaming, transaction);
    }
  }
}

}  // namespace ferry::detail
