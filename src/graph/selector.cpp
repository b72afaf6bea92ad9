#include "graph/selector.h"

#include <algorithm>
#include <charconv>

#include "base/fail.h"

namespace ferry::detail {
namespace {

[[noreturn]] void fail_syntax(std::string_view selector, std::string_view cause) {
  fail(
      ErrorKind::argument, text("'{}' is not a path or selector: {}.", escaped(selector), cause),
      "Join keys with /, as `ferry ls` prints them, and put \"quotes\" around a key that holds / * = or \".");
}

/// Reads what follows a backslash within quotes.
void take_escape(std::string_view selector, std::string_view& rest, std::string& out) {
  const char letter = rest.empty() ? '\0' : rest.front();
  if (const std::size_t at = std::string_view("ntr\"\\").find(letter); at != std::string_view::npos) {
    out += std::string_view("\n\t\r\"\\")[at];
    rest.remove_prefix(1);
    return;
  }
  const std::size_t length = letter == 'x' ? 3 : 5;
  unsigned code = 0;
  if ((letter != 'x' && letter != 'u') || rest.size() < length ||
      std::from_chars(rest.data() + 1, rest.data() + length, code, 16).ptr != rest.data() + length) {
    fail_syntax(selector, R"(a backslash must begin one of \n \t \r \" \\ \xNN and \uNNNN)");
  }
  if (letter == 'x') {
    out += static_cast<char>(code);
  } else {
    append_code_point(out, code);
  }
  rest.remove_prefix(length);
}

/// Reads up to and including the closing quote.
void take_quoted(std::string_view selector, std::string_view& rest, std::string& out) {
  while (!rest.empty()) {
    const char c = rest.front();
    rest.remove_prefix(1);
    if (c == '"') return;
    if (c == '\\') {
      take_escape(selector, rest, out);
    } else {
      out += c;
    }
  }
  fail_syntax(selector, "a quote is not closed");
}

/// Returns true if `name` consists of the literals with any text between them. With `up_to_a_dot`, a leading
/// part of `name` that ends before a dot may match instead. `positions` receives the place of each literal.
bool matches_glob(const std::vector<std::string>& literals, std::string_view name, bool up_to_a_dot,
                  std::vector<std::size_t>* positions = nullptr) {
  const auto found_at = [positions](std::size_t at) {
    if (positions != nullptr) positions->push_back(at);
    return at != std::string_view::npos;
  };
  if (!name.starts_with(literals.front())) return false;
  found_at(0);
  std::size_t end = literals.front().size();
  if (literals.size() == 1) return end == name.size() || (up_to_a_dot && name[end] == '.');
  for (std::size_t i = 1; i + 1 < literals.size(); ++i) {
    const std::size_t at = name.find(literals[i], end);
    if (!found_at(at)) return false;
    end = at + literals[i].size();
  }
  const std::string& last = literals.back();
  if (up_to_a_dot && !last.empty()) {
    if (const std::size_t at = name.find(last + '.', end); at != std::string_view::npos) return found_at(at);
  }
  return name.substr(end).ends_with(last) && found_at(name.size() - last.size());
}

}  // namespace

std::vector<std::size_t> locate_literals(const std::vector<std::string>& literals, std::string_view key) {
  std::vector<std::size_t> positions;
  if (!matches_glob(literals, key, true, &positions)) positions.clear();
  return positions;
}

Selector::Selector(std::string_view text) : text_(text) {
  if (text.empty()) fail_syntax(text, "it is empty");
  if (text == kRootPath) return;
  // A slash at either end is a habit from file names, and can mean nothing else.
  std::string_view rest = text.starts_with('/') && text.size() > 1 ? text.substr(1) : text;
  while (!rest.empty()) {
    patterns_.push_back(parse_pattern(rest));
    if (!rest.empty()) rest.remove_prefix(1);
  }
}

Selector::Pattern Selector::parse_pattern(std::string_view& rest) const {
  using Accepts = Pattern::Accepts;
  const std::string_view whole = rest.substr(0, rest.find('/'));
  if (whole.empty()) fail_syntax(text_, "one of its segments is empty");
  const auto enclosed = [whole](char open, char close) {
    return whole.front() == open && whole.back() == close;
  };
  const std::string_view inside = whole.size() < 2 ? whole : whole.substr(1, whole.size() - 2);

  Pattern pattern{.literals = {""}};
  if (whole == "**") pattern.accepts = Accepts::any_depth;
  if (enclosed('<', '>')) pattern.accepts = Accepts::special;
  if (enclosed('[', ']') && is_integer_text(inside)) pattern.accepts = Accepts::index;
  if (pattern.accepts != Accepts::any) {
    rest.remove_prefix(whole.size());
    pattern.literals.front() = inside;
    return pattern;
  }
  while (!rest.empty() && rest.front() != '/') {
    const char c = rest.front();
    rest.remove_prefix(1);
    if (c == '*') {
      pattern.literals.emplace_back();
    } else if (c == '"') {
      pattern.accepts = Accepts::name;
      take_quoted(text_, rest, pattern.literals.back());
    } else {
      pattern.literals.back() += c;
    }
  }
  return pattern;
}

bool Selector::matches(const Pattern& pattern, const Segment& segment, bool up_to_a_dot) {
  using Accepts = Pattern::Accepts;
  const bool bare = pattern.accepts == Accepts::any;
  switch (segment.type) {
    case Segment::Type::name:
      if (bare && segment.ambiguous && pattern.literals.size() == 1) return false;
      return (bare || pattern.accepts == Accepts::name) &&
             matches_glob(pattern.literals, segment.text, up_to_a_dot);
    case Segment::Type::index:
      return (bare || pattern.accepts == Accepts::index) &&
             matches_glob(pattern.literals, segment.plain(), false);
    case Segment::Type::special:
      if (bare)
        return pattern.literals.size() == 2 && pattern.literals[0].empty() && pattern.literals[1].empty();
      return pattern.accepts == Accepts::special && pattern.literals.front() == segment.plain();
  }
  return false;
}

void Selector::add_position(State& state, std::uint32_t position) const {
  // `**` may match no segment at all, so the position after it is reached too.
  for (;; ++position) {
    if (state.empty() || state.back() < position) state.push_back(position);
    if (position == patterns_.size() || patterns_[position].accepts != Pattern::Accepts::any_depth) return;
  }
}

Selector::State Selector::start() const {
  State state;
  add_position(state, 0);
  return state;
}

Selector::State Selector::step(const State& state, const Segment& segment, Match match) const {
  if (selects(state)) return state;
  State next;
  for (const char32_t position : state) {
    const Pattern& pattern = patterns_[position];
    if (pattern.accepts == Pattern::Accepts::any_depth) {
      add_position(next, position);
    } else if (matches(pattern, segment,
                       match == Match::dotted_prefixes && position + 1 == patterns_.size())) {
      add_position(next, position + 1);
    }
  }
  return next;
}

bool Selector::has_wildcards() const {
  return std::ranges::any_of(patterns_, [](const Pattern& pattern) {
    return pattern.accepts == Pattern::Accepts::any_depth || pattern.literals.size() > 1;
  });
}

bool Selector::names(std::size_t position, const Segment& segment) const {
  return matches(patterns_[position], segment, false);
}

std::optional<std::string_view> Selector::literal(std::size_t position) const {
  const Pattern& pattern = patterns_[position];
  if (pattern.accepts != Pattern::Accepts::any && pattern.accepts != Pattern::Accepts::name)
    return std::nullopt;
  return pattern.literals.front();
}

std::optional<std::string_view> Selector::dotted_prefix() const {
  return patterns_.empty() ? std::nullopt : literal(patterns_.size() - 1);
}

}  // namespace ferry::detail
