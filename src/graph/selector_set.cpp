#include "graph/selector_set.h"

#include <algorithm>
#include <map>
#include <tuple>

namespace ferry::detail {
namespace {

/// Trying this many globs is quicker than looking up every part of a name.
constexpr std::size_t kTriedGlobs = 16;

}  // namespace

SelectorSet::SelectorSet(std::span<const std::string> selectors) {
  using Accepts = Selector::Pattern::Accepts;
  std::map<std::tuple<Place, Accepts, bool, std::vector<std::string>>, Place> known;
  add_fork();
  for (const std::string& text : selectors) {
    const std::vector<Selector::Pattern>& patterns = selectors_.emplace_back(text).patterns_;
    std::span used(patterns);
    // A final `**` adds nothing, since what lies below a selected path is selected.
    while (!used.empty() && used.back().accepts == Accepts::any_depth) used = used.first(used.size() - 1);
    Place place = 0;
    for (const Selector::Pattern& pattern : used) {
      Fork& fork = forks_[place];
      if (pattern.accepts != Accepts::any_depth) {
        const bool is_last = &pattern == &patterns.back();
        const auto [found, added] = known.try_emplace({place, pattern.accepts, is_last, pattern.literals});
        if (added) add_branch(fork, {&pattern, is_last, found->second = add_fork()});
        place = found->second;
      } else if (!fork.repeats) {
        if (fork.any_depth == 0) fork.any_depth = add_fork();
        place = fork.any_depth;
        forks_[place].repeats = true;
      }
    }
    forks_[place].ending.push_back(selectors_.size() - 1);
  }
}

SelectorSet::Place SelectorSet::add_fork() {
  forks_.emplace_back();
  return static_cast<Place>(forks_.size() - 1);
}

void SelectorSet::add_branch(Fork& fork, const Branch& branch) {
  const std::vector<std::string>& literals = branch.pattern->literals;
  if (literals.size() == 1) {
    fork.exact.emplace(literals.front(), branch);
    fork.longest_exact = std::max(fork.longest_exact, literals.front().size());
    return;
  }
  // The best literal is one that no other glob is filed under, and then the longest.
  const std::string& best = *std::ranges::max_element(literals, {}, [&](const std::string& literal) {
    return std::tuple(!literal.empty(), !fork.many_globs.contains(literal), literal.size());
  });
  if (best.empty() || fork.globs.size() < kTriedGlobs) return fork.globs.push_back(branch);
  fork.many_globs.emplace(best, branch);
  fork.literal_sizes.insert(best.size());
}

void SelectorSet::reach(State& state, Place place) const {
  state.push_back(place);
  if (forks_[place].any_depth != 0) state.push_back(forks_[place].any_depth);
}

SelectorSet::State SelectorSet::start() const {
  State state;
  if (!selectors_.empty()) reach(state, 0);
  return state;
}

void SelectorSet::follow(const Fork& fork, const Segment& segment, State& next) const {
  const auto attempt = [&](const Branch& branch) {
    if (Selector::matches(*branch.pattern, segment, branch.is_last)) reach(next, branch.to);
  };
  const auto attempt_all = [&](const BranchesByText& branches, std::string_view key) {
    for (auto [found, end] = branches.equal_range(key); found != end; ++found) attempt(found->second);
  };
  std::ranges::for_each(fork.globs, attempt);
  if (fork.exact.empty() && fork.many_globs.empty()) return;
  const std::string spelled = segment.type == Segment::Type::name ? std::string() : segment.plain();
  const std::string_view name = segment.type == Segment::Type::name ? segment.text : spelled;
  if (name.size() <= fork.longest_exact) attempt_all(fork.exact, name);
  for (std::size_t dot = name.find('.'); dot <= fork.longest_exact; dot = name.find('.', dot + 1))
    attempt_all(fork.exact, name.substr(0, dot));
  for (const std::size_t size : fork.literal_sizes) {
    for (std::size_t at = 0; at + size <= name.size(); ++at)
      attempt_all(fork.many_globs, name.substr(at, size));
  }
}

SelectorSet::State SelectorSet::step(const State& state, const Segment& segment) const {
  State next;
  for (const Place place : state) {
    if (forks_[place].repeats) next.push_back(place);
    follow(forks_[place], segment, next);
  }
  if (next.size() > 1) {
    std::ranges::sort(next);
    next.erase(std::unique(next.begin(), next.end()), next.end());
  }
  return next;
}

std::vector<std::size_t> SelectorSet::ending_at(const State& state) const {
  std::vector<std::size_t> found;
  for (const Place place : state)
    found.insert(found.end(), forks_[place].ending.begin(), forks_[place].ending.end());
  return found;
}

bool SelectorSet::selects(const State& state) const {
  return std::ranges::any_of(state, [this](Place place) { return !forks_[place].ending.empty(); });
}

bool SelectorSet::can_go_on(const State& state) const {
  return std::ranges::any_of(
      state, [this](Place place) { return !forks_[place].exact.empty() || !forks_[place].globs.empty(); });
}

}  // namespace ferry::detail
