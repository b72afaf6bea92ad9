#include "graph/selection.h"

#include <algorithm>
#include <bitset>
#include <utility>

#include "base/fail.h"
#include "graph/selector_set.h"

namespace ferry::detail {
namespace {

/// Calls `visit(entry, state)` for every entry that the selector can still match, down to the selected ones.
template <typename Visit>
void walk(const Outline& outline, const Selector& selector, Visit visit) {
  std::vector<std::pair<EntryId, Selector::State>> ancestors;
  for (EntryId id = 0; id < outline.size();) {
    while (!ancestors.empty() && ancestors.back().first != outline[id].parent) ancestors.pop_back();
    Selector::State state =
        id == 0 ? selector.start() : selector.step(ancestors.back().second, outline[id].segment);
    if (!state.empty()) visit(id, state);
    if (state.empty() || selector.selects(state)) {
      id = outline[id].end;
    } else {
      ancestors.emplace_back(id++, std::move(state));
    }
  }
}

/// Returns up to three of `paths` that look most like `typed`. Shared pairs of letters give a shortlist,
/// which is then ranked by edit distance.
std::vector<std::string> nearest(std::string_view typed, std::span<const std::string> paths) {
  constexpr std::size_t kShortlist = 200;
  constexpr std::size_t kCompared = 300;
  const auto pair_at = [](std::string_view s, std::size_t i) {
    return static_cast<std::size_t>(static_cast<unsigned char>(s[i - 1])) << 8U |
           static_cast<unsigned char>(s[i]);
  };
  std::bitset<1U << 16U> pairs;
  for (std::size_t i = 1; i < typed.size(); ++i) pairs.set(pair_at(typed, i));

  std::vector<std::pair<double, std::size_t>> ranked;
  for (const std::string& path : paths) {
    double shared = 0;
    for (std::size_t i = 1; i < path.size(); ++i) shared += pairs.test(pair_at(path, i)) ? 1 : 0;
    ranked.emplace_back(-shared / static_cast<double>(path.size() + typed.size()), ranked.size());
  }
  std::ranges::sort(ranked);
  ranked.resize(std::min(ranked.size(), kShortlist));
  for (auto& [distance, index] : ranked) {
    // A common slip is to leave out the leading segments, so the path's tail counts as well.
    const std::string_view path = std::string_view(paths[index]).substr(0, kCompared);
    const std::string_view tail = path.substr(path.rfind('/') + 1);
    const std::string_view wanted = typed.substr(0, kCompared);
    const auto by_tail = static_cast<double>(edit_distance(wanted, tail.substr(0, wanted.size())));
    distance = std::min(static_cast<double>(edit_distance(wanted, path)), by_tail + 0.5);
  }
  std::ranges::sort(ranked);
  std::vector<std::string> best;
  for (std::size_t i = 0; i < std::min<std::size_t>(ranked.size(), 3); ++i)
    best.push_back(paths[ranked[i].second]);
  return best;
}

/// Returns the first few of `paths` that contain the pieces of `typed` between its wildcards, in any case. A
/// path below one that is returned is left out.
std::vector<std::string> containing(std::string_view typed, std::span<const std::string> paths) {
  constexpr std::size_t kMostContaining = 5;
  const std::string wanted = lowercase(typed);
  std::vector<std::string> found;
  if (wanted.find_first_not_of("*/") == std::string::npos) return found;
  for (const std::string& path : paths) {
    if (found.size() == kMostContaining) break;
    if (!found.empty() && path.starts_with(found.back() + '/')) continue;
    const std::string lower = lowercase(path);
    std::size_t at = 0;
    for (std::size_t start = 0, end = 0; start < wanted.size() && at != std::string::npos; start = end + 1) {
      end = std::min(wanted.find_first_of("*/", start), wanted.size());
      if ((at = lower.find(wanted.substr(start, end - start), at)) != std::string::npos) at += end - start;
    }
    if (at != std::string::npos) found.push_back(path);
  }
  return found;
}

[[noreturn]] void fail_with_remedy(std::string_view subject, const Selector& selector,
                                   std::string_view remedy) {
  fail(ErrorKind::no_match, text("'{}' matches nothing in {}.", escaped(selector.text()), subject), remedy);
}

}  // namespace

std::vector<EntryId> select_tops(const Outline& outline, const Selector& selector) {
  std::vector<EntryId> tops;
  walk(outline, selector, [&](EntryId id, const Selector::State& state) {
    if (selector.selects(state)) tops.push_back(id);
  });
  if (tops.empty()) fail_no_match(outline, selector);
  return tops;
}

bool selects_anything(const Outline& outline, const Selector& selector) {
  return !find_tops(outline, {&selector.text(), 1}).front().empty();
}

std::vector<std::vector<EntryId>> find_tops(const Outline& outline, std::span<const std::string> selectors) {
  const SelectorSet set(selectors);
  std::vector<std::vector<EntryId>> tops(set.size());
  std::vector<std::pair<EntryId, SelectorSet::State>> ancestors;
  for (EntryId id = 0; id < outline.size();) {
    while (!ancestors.empty() && ancestors.back().first != outline[id].parent) ancestors.pop_back();
    SelectorSet::State state = id == 0 ? set.start() : set.step(ancestors.back().second, outline[id].segment);
    for (const std::size_t selector : set.ending_at(state)) {
      if (tops[selector].empty() || outline[tops[selector].back()].end <= id) tops[selector].push_back(id);
    }
    if (state.empty()) {
      id = outline[id].end;
    } else {
      ancestors.emplace_back(id++, std::move(state));
    }
  }
  return tops;
}

std::vector<std::vector<EntryId>> select_each(const Outline& outline,
                                              std::span<const std::string> selectors) {
  std::vector<std::vector<EntryId>> tops = find_tops(outline, selectors);
  for (std::size_t i = 0; i < tops.size(); ++i) {
    if (tops[i].empty()) fail_no_match(outline, Selector(selectors[i]));
  }
  return tops;
}

std::vector<EntryId> flag_subtrees(const Outline& outline, std::vector<EntryId> tops,
                                   std::vector<bool>& selected) {
  std::vector<EntryId> flagged;
  while (!tops.empty()) {
    const EntryId top = tops.back();
    tops.pop_back();
    for (EntryId id = top; id < outline[top].end;) {
      if (selected[id]) {
        id = outline[id].end;
        continue;
      }
      selected[id] = true;
      flagged.push_back(id);
      // A reference back to an enclosing container would select everything around it.
      const EntryId first = outline[id].same_as;
      if (first != kNoEntry && outline[first].end <= id) tops.push_back(first);
      ++id;
    }
  }
  return flagged;
}

std::vector<bool> select_subtrees(const Outline& outline, std::span<const std::string> selectors) {
  std::vector<bool> selected(outline.size());
  for (std::vector<EntryId>& tops : select_each(outline, selectors))
    flag_subtrees(outline, std::move(tops), selected);
  return selected;
}

void fail_no_match(const Outline& outline, const Selector& selector) {
  const std::string& file = outline.document().name;
  if (!selector.text().starts_with('*')) {
    walk(outline, selector, [&](EntryId id, const Selector::State& /*state*/) {
      if (outline[id].same_as == kNoEntry) return;
      fail_with_remedy(
          file, selector,
          text("{0} is the same object as {1}. Its contents are listed, and selected, under {1}.",
               outline.path(id), outline.path(outline[id].same_as)));
    });
  }
  std::vector<std::string> paths;
  std::size_t budget = std::size_t{32} << 20U;
  for (EntryId id = 1; id < outline.size() && budget > 0; ++id) {
    budget -= std::min(budget, paths.emplace_back(outline.path(id)).size() + sizeof(std::string));
  }
  fail_no_match(file, selector, paths);
}

void fail_no_match(std::string_view subject, const Selector& selector, std::span<const std::string> paths) {
  std::string remedy = paths.empty() ? "It holds no keys or attributes." : "The nearest paths are:";
  std::vector<std::string> offers = containing(selector.text(), paths);
  for (std::string& path : offers.size() < 3 ? nearest(selector.text(), paths) : std::vector<std::string>()) {
    if (offers.size() < 3 && std::ranges::count(offers, path) == 0) offers.push_back(std::move(path));
  }
  for (const std::string& path : offers) remedy += "\n  " + path;
  fail_with_remedy(subject, selector, remedy);
}

}  // namespace ferry::detail
