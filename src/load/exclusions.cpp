#include "load/exclusions.h"

#include <algorithm>

#include "base/fail.h"
#include "graph/selection.h"
#include "load/state_match.h"

namespace ferry::detail {
namespace {

bool selects_key(const Selector& selector, std::string_view key) {
  const auto selects = [&](std::string_view name) {
    return selector.selects(selector.step(selector.start(), Segment::name(name)));
  };
  return attribute_name(key) != kFingerprintsKey && (selects(key) || selects(uncompiled_key(key)));
}

std::string key_list(std::span<const std::string> keys) {
  constexpr std::size_t kShown = 20;
  std::string list;
  for (const std::string& key : keys.first(std::min(keys.size(), kShown)))
    list += (list.empty() ? "" : ", ") + escaped(key);
  return keys.size() > kShown ? text("{} and {} more", list, keys.size() - kShown) : list;
}

KeySet string_keys(const Document& document) {
  const Graph& graph = document.graph;
  const NodeId dict = graph.mapping(document.root);
  const std::span<const NodeId> pairs = dict == kNoNode ? std::span<const NodeId>() : graph.items(dict);
  KeySet keys;
  for (std::size_t i = 0; i < pairs.size(); i += 2) {
    if (graph.is(pairs[i], Kind::string)) keys.emplace(graph.bytes(pairs[i]));
  }
  return keys;
}

}  // namespace

std::string uncompiled_key(std::string_view key) {
  constexpr std::string_view kWrapped = "_orig_mod.";
  std::string plain(key);
  for (auto at = plain.find(kWrapped); at != std::string::npos; at = plain.find(kWrapped, at))
    plain.erase(at, kWrapped.size());
  return plain;
}

bool KeySelectors::selects(std::string_view key) const {
  return std::ranges::any_of(selectors_,
                             [&](const Selector& selector) { return selects_key(selector, key); });
}

void KeySelectors::require_matches(std::string_view subject, std::span<const std::string> keys) const {
  for (const Selector& selector : selectors_) {
    if (std::ranges::any_of(keys, [&](const std::string& key) { return selects_key(selector, key); }))
      continue;
    std::vector<std::string> paths;
    for (const std::string& key : keys) append_segment(paths.emplace_back(), Segment::name(key));
    fail_no_match(subject, selector, paths);
  }
}

LeftOut check_fingerprints(const Fingerprints& recorded, std::string_view prefix,
                           std::span<const std::string> parameters, const KeySet& present,
                           const FingerprintDiffers& differs, std::string_view subject) {
  LeftOut left_out;
  // A part of the module may have been compiled on one side only.
  Fingerprints unused;
  for (const auto& [name, fingerprint] : recorded) unused.emplace(uncompiled_key(name), fingerprint);
  std::vector<std::string> changed;
  for (const std::string& key : parameters) {
    const auto found = key.starts_with(prefix) ? unused.extract(uncompiled_key(key.substr(prefix.size())))
                                               : Fingerprints::node_type();
    if (found.empty() || present.contains(key)) continue;
    left_out.keys.insert(key);
    if (differs(key, found.mapped())) changed.push_back(key);
  }
  if (!changed.empty()) {
    fail(ErrorKind::mismatch,
         text("{} was saved beside other frozen weights than this module has: {}.", subject,
              key_list(changed)),
         "It holds only their fingerprints. Build the module with the same pretrained weights and dtype.");
  }
  for (const auto& [name, fingerprint] : unused) left_out.unexpected.push_back(text("{}{}", prefix, name));
  return left_out;
}

LeftOut find_left_out(const Document& document, const ExcludingModule& module, bool strict,
                      ApiLanguage language) {
  LeftOut left_out;
  KeySet accounted_for = string_keys(document);  // It also gains each key that is left out.
  for (const auto& [prefix, selectors] : module.exclusions) {
    LeftOut found;
    if (selectors) {
      const KeySelectors excluded(*selectors);
      const auto add_if_selected = [&, &start = prefix](std::string_view key) {
        if (key.starts_with(start) && excluded.selects(key.substr(start.size()))) found.keys.emplace(key);
      };
      std::ranges::for_each(accounted_for, add_if_selected);
      std::ranges::for_each(module.tensors, add_if_selected);
    } else if (const std::string entry = prefix + std::string(kFingerprintsKey);
               accounted_for.contains(entry) && left_out.keys.insert(entry).second) {
      const NodeId node = document.graph.find(document.root, entry);
      found = check_fingerprints(read_fingerprints(document, node, escaped(entry)), prefix, module.parameters,
                                 accounted_for, module.differs, document.name);
    }
    accounted_for.insert(found.keys.begin(), found.keys.end());
    left_out.keys.merge(found.keys);
    left_out.unexpected.insert(left_out.unexpected.end(), found.unexpected.begin(), found.unexpected.end());
  }
  if (strict && !left_out.unexpected.empty()) {
    fail(ErrorKind::mismatch,
         text("{} has fingerprints of {}, which the module lacks.", document.name,
              key_list(left_out.unexpected)),
         text("Pass {} if that is intended.", non_strict_argument(language)));
  }
  return left_out;
}

}  // namespace ferry::detail
