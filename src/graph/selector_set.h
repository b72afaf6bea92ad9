// Matches many selectors at once, at a cost per step that does not grow with their number.
#pragma once

#include <cstdint>
#include <deque>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "graph/selector.h"

namespace ferry::detail {

/// The selectors are merged into a tree, whose branches are found by the text of a segment.
class SelectorSet {
 public:
  /// Holds the places in the tree that the path so far has reached. If it is empty, nothing below can match.
  using State = std::u32string;

  /// Throws ErrorKind::argument for bad syntax.
  explicit SelectorSet(std::span<const std::string> selectors);
  SelectorSet(const SelectorSet&) = delete;
  SelectorSet& operator=(const SelectorSet&) = delete;
  ~SelectorSet() = default;

  [[nodiscard]] std::size_t size() const { return selectors_.size(); }
  [[nodiscard]] const Selector& operator[](std::size_t index) const { return selectors_[index]; }

  /// Returns the state at the root.
  [[nodiscard]] State start() const;
  [[nodiscard]] State step(const State& state, const Segment& segment) const;

  /// Returns the indices of the selectors that end at the path so far. Unlike a Selector's, the state does
  /// not remember them below that path.
  [[nodiscard]] std::vector<std::size_t> ending_at(const State& state) const;
  [[nodiscard]] bool selects(const State& state) const;
  /// Returns true if a selector may end below the path so far.
  [[nodiscard]] bool can_go_on(const State& state) const;

 private:
  using Place = char32_t;

  struct Branch {
    const Selector::Pattern* pattern;
    bool is_last;
    Place to;
  };
  using BranchesByText = std::unordered_multimap<std::string_view, Branch>;

  struct Fork {
    BranchesByText exact;
    std::vector<Branch> globs;  ///< Each of these is tried.
    BranchesByText many_globs;  ///< Each further glob is filed under one of its literals.
    std::set<std::size_t> literal_sizes;
    std::size_t longest_exact = 0;
    Place any_depth = 0;  ///< This is where `**` leads, or 0.
    bool repeats = false;
    std::vector<std::size_t> ending;
  };

  Place add_fork();
  static void add_branch(Fork& fork, const Branch& branch);
  void reach(State& state, Place place) const;
  void follow(const Fork& fork, const Segment& segment, State& next) const;

  std::deque<Selector> selectors_;
  std::deque<Fork> forks_;
};

}  // namespace ferry::detail
