#include "ops/diff_code.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/text.h"
#include "formats/program/code_listing.h"
#include "formats/program/program_reader.h"

namespace ferry::detail {
namespace {

/// Returns a line's text around the offset `at`.
std::string excerpt(std::string_view line, std::size_t at) {
  constexpr std::size_t kWidth = 60;
  const std::size_t indent = std::min(line.find_first_not_of(' '), std::min(at, line.size()));
  const std::size_t start = at < indent + kWidth - 10 ? indent : at - kWidth / 2;
  return text("{}{}{}", start > indent ? "..." : "", escaped(line.substr(start, kWidth)),
              line.size() > start + kWidth ? "..." : "");
}

class UnitDiffer {
 public:
  explicit UnitDiffer(std::vector<Change>& changes) : changes_(changes) {}

  /// Lines that were only replaced are each reported. Otherwise the whole stretch is, by its first lines.
  void compare(std::span<const CodeLine> a, std::span<const CodeLine> b) {
    for (; !a.empty() && !b.empty() && a.front().text == b.front().text; a = a.subspan(1), b = b.subspan(1))
      compare(a.front(), b.front());
    for (; a.size() != b.size() && !a.empty() && !b.empty() && a.back().text == b.back().text;
         a = a.first(a.size() - 1), b = b.first(b.size() - 1))
      compare(a.back(), b.back());
    if (a.size() == b.size()) {
      for (std::size_t i = 0; i < a.size(); ++i) compare(a[i], b[i]);
    } else if (a.empty() || b.empty()) {
      const std::span<const CodeLine> lines = a.empty() ? b : a;
      Change change{code_path(lines.front().place), a.empty() ? ChangeKind::added : ChangeKind::removed};
      (a.empty() ? change.b : change.a) = excerpt(lines.front().text, 0) + more(lines);
      changes_.push_back(std::move(change));
    } else {
      compare(a.front(), b.front());
      changes_.back().a += more(a);
      changes_.back().b += more(b);
    }
  }

 private:
  static std::string more(std::span<const CodeLine> lines) {
    return lines.size() > 1 ? text(" and {}", counted(lines.size() - 1, "more line")) : "";
  }

  void compare(const CodeLine& a, const CodeLine& b) {
    if (a.text != b.text || a.devices.size() != b.devices.size()) {
      const auto at = static_cast<std::size_t>(std::ranges::mismatch(a.text, b.text).in1 - a.text.begin());
      return changes_.push_back(
          {code_path(a.place), ChangeKind::code, excerpt(a.text, at), excerpt(b.text, at)});
    }
    for (std::size_t i = 0; i < a.devices.size(); ++i) {
      if (a.devices[i] != b.devices[i] && moves_.emplace(a.place, a.devices[i], b.devices[i]).second)
        changes_.push_back({code_path(a.place), ChangeKind::device, escaped(a.devices[i].str()),
                            escaped(b.devices[i].str())});
    }
  }

  std::vector<Change>& changes_;
  std::set<std::tuple<std::string_view, Device, Device>> moves_;
};

}  // namespace

std::vector<Change> diff_code(CodeOwner a, CodeOwner b) {
  const std::string section = text("<{}>", kCodeSection);
  if (!a.file.program && !b.file.program) return {};
  if (!a.file.program) return {{section, ChangeKind::added, "", std::string(program_noun(b.file))}};
  if (!b.file.program) return {{section, ChangeKind::removed, std::string(program_noun(a.file)), ""}};
  std::vector<Change> changes;
  const std::vector<CodeUnit> ours = list_code(a.document, *a.file.program);
  const std::vector<CodeUnit> theirs = list_code(b.document, *b.file.program);
  std::multimap<std::string_view, const CodeUnit*> unmatched;
  for (const CodeUnit& unit : theirs) unmatched.emplace(unit.name, &unit);
  UnitDiffer differ(changes);
  for (const CodeUnit& unit : ours) {
    const auto other = unmatched.lower_bound(unit.name);
    const bool found = other != unmatched.end() && other->first == unit.name;
    differ.compare(unit.lines, found ? std::span(other->second->lines) : std::span<const CodeLine>());
    if (found) unmatched.erase(other);
  }
  for (const auto& [name, unit] : unmatched) differ.compare({}, unit->lines);
  return changes;
}

}  // namespace ferry::detail
