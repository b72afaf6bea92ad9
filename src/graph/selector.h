// A selector is a path with wildcards. docs/selectors.md defines the syntax.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "graph/path.h"

namespace ferry::detail {

/// Matches a path one segment at a time, so that any walk can use it, over a file or over live objects.
class Selector {
 public:
  /// Holds the positions in the selector that the path so far may have reached, in ascending order. If it is
  /// empty, nothing below can match. It is a string so that the usual few positions need no allocation.
  using State = std::u32string;

  /// Says whether the last pattern also matches the part of a key before a dot.
  enum class Match : std::uint8_t { dotted_prefixes, whole_keys };

  /// Throws ErrorKind::argument for bad syntax.
  explicit Selector(std::string_view text);

  [[nodiscard]] const std::string& text() const { return text_; }

  /// Returns the state at the root.
  [[nodiscard]] State start() const;
  [[nodiscard]] State step(const State& state, const Segment& segment,
                           Match match = Match::dotted_prefixes) const;

  /// Returns true if the path so far, and so everything below it, is selected.
  [[nodiscard]] bool selects(const State& state) const {
    return !state.empty() && state.back() == patterns_.size();
  }

  // The members below serve callers that use a selector as the path of one value.
  [[nodiscard]] std::size_t size() const { return patterns_.size(); }
  [[nodiscard]] bool has_wildcards() const;
  [[nodiscard]] bool ends_with_wildcard() const {
    return !patterns_.empty() && patterns_.back().literals.size() > 1;
  }
  /// Returns true if pattern `position` matches the whole of `segment`.
  [[nodiscard]] bool names(std::size_t position, const Segment& segment) const;
  /// Returns the text of pattern `position` without its quotes or brackets, as Segment::plain() would.
  [[nodiscard]] const std::string& plain(std::size_t position) const {
    return patterns_[position].literals.front();
  }
  /// Returns the text of pattern `position`, if that could be a string key.
  [[nodiscard]] std::optional<std::string_view> literal(std::size_t position) const;
  /// Returns the text of the last pattern, if it could be the leading part of dotted keys.
  [[nodiscard]] std::optional<std::string_view> dotted_prefix() const;
  /// Returns the pieces of text around each `*` of the last pattern. There has to be a pattern.
  [[nodiscard]] const std::vector<std::string>& last_literals() const { return patterns_.back().literals; }

 private:
  friend class SelectorSet;

  struct Pattern {
    enum class Accepts : std::uint8_t { any, name, index, special, any_depth };
    Accepts accepts = Accepts::any;
    std::vector<std::string> literals;  ///< These are the pieces of text around each `*`.
  };

  [[nodiscard]] Pattern parse_pattern(std::string_view& rest) const;
  void add_position(State& state, std::uint32_t position) const;
  [[nodiscard]] static bool matches(const Pattern& pattern, const Segment& segment, bool up_to_a_dot);

  std::string text_;
  std::vector<Pattern> patterns_;
};

/// Matches the pieces of text around each `*` against a key, or its part before a dot, and returns the
/// position of each piece. A `*` takes as little as it can, unless it ends the pattern. The result is empty
/// if there is no match.
[[nodiscard]] std::vector<std::size_t> locate_literals(const std::vector<std::string>& literals,
                                                       std::string_view key);

}  // namespace ferry::detail
