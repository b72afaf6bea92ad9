// Selectors: paths with wildcards. docs/selectors.md defines them.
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
  /// The set of positions in the selector that the path so far may have reached. With 0, nothing below
  /// can match.
  using State = std::uint64_t;

  /// Throws ErrorKind::argument for bad syntax.
  explicit Selector(std::string_view text);

  [[nodiscard]] const std::string& text() const { return text_; }

  /// The state at the root.
  [[nodiscard]] State start() const { return closure(1); }
  [[nodiscard]] State step(State state, const Segment& segment) const;

  /// True if the path so far, and so everything below it, is selected.
  [[nodiscard]] bool selects(State state) const { return (state >> patterns_.size() & 1U) != 0; }

  // For using a selector as the path of one thing.
  [[nodiscard]] std::size_t size() const { return patterns_.size(); }
  [[nodiscard]] bool has_wildcards() const;
  /// True if pattern `position` names the whole of `segment`.
  [[nodiscard]] bool names(std::size_t position, const Segment& segment) const;
  /// The text of the last pattern, if it could be the leading part of dotted keys.
  [[nodiscard]] std::optional<std::string_view> dotted_prefix() const;

 private:
  struct Pattern {
    enum class Accepts : std::uint8_t { name_or_index, name, index, special, any_depth };
    Accepts accepts = Accepts::name_or_index;
    std::vector<std::string> literals;  ///< The text around each `*`.
  };

  [[nodiscard]] Pattern parse_pattern(std::string_view& rest) const;
  [[nodiscard]] State closure(State state) const;
  [[nodiscard]] static bool matches(const Pattern& pattern, const Segment& segment, bool up_to_a_dot);

  std::string text_;
  std::vector<Pattern> patterns_;
};

/// The position of the first `=` outside quotes, as in SELECTOR=DEVICE, or npos.
[[nodiscard]] std::size_t find_assignment(std::string_view text);

}  // namespace ferry::detail
