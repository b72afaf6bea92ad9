// Renders a Diff as text and as JSON.
#include <algorithm>
#include <array>
#include <map>

#include "base/json_writer.h"
#include "base/table.h"
#include "base/text.h"
#include "base/unexamined.h"
#include "tensorferry/diff.h"

namespace ferry {
namespace {

using detail::counted;
using detail::JsonWriter;
using detail::Style;
using detail::Table;
using detail::text;

std::string details_of(const Change& change) {
  if (!change.numbers)
    return change.a.empty() || change.b.empty() ? change.a + change.b : text("{} -> {}", change.a, change.b);
  const ValueDifference& found = *change.numbers;
  if (found.differing == 0) return counted(found.nans_a, "NaN") + " in the same places of both";
  std::string out = text("{} of {} differ", found.differing, found.elements);
  if (found.max_abs > 0) out += text(", by at most {:.3g} (relative {:.3g})", found.max_abs, found.max_rel);
  if (found.nans_a + found.nans_b > 0) out += text("; NaNs {} -> {}", found.nans_a, found.nans_b);
  return out;
}

Style style_of(const Change& change) { return change.is_difference() ? Style::bad : Style::faint; }

struct ChangeGroup {
  std::size_t count = 0;
  const Change* example =
      nullptr;  ///< This is the first change, or the one whose elements are furthest apart.
};

std::map<ChangeKind, ChangeGroup> changes_by_kind(const Diff& diff) {
  const auto distance = [](const Change& change) { return change.numbers ? change.numbers->max_abs : 0; };
  std::map<ChangeKind, ChangeGroup> groups;
  for (const Change& change : diff.changes) {
    ChangeGroup& group = groups[change.kind];
    ++group.count;
    if (group.example == nullptr || distance(change) > distance(*group.example)) group.example = &change;
  }
  return groups;
}

/// Returns the lines that follow the changes.
std::string verdict_of(const Diff& diff) {
  const auto count = [&](ChangeKind kind) {
    return static_cast<std::size_t>(std::ranges::count(diff.changes, kind, &Change::kind));
  };
  const auto differences =
      static_cast<std::size_t>(std::ranges::count_if(diff.changes, &Change::is_difference));
  std::string verdict = differences > 0 ? counted(differences, "difference")
                        : diff.max_abs > 0
                            ? text("No value differs beyond the tolerance (at most {:.3g})", diff.max_abs)
                            : "No value differs";
  if (differences == 0 && !diff.unexamined.empty()) verdict += " in what was examined";
  if (const std::size_t moved = count(ChangeKind::device); moved > 0)
    verdict += text("; {}", counted(moved, "device change"));
  const bool has_no_pairs =
      diff.compared_tensors == 0 && count(ChangeKind::added) > 0 && count(ChangeKind::removed) > 0;
  return text(
      "{}{}{}. Compared {}.\n", detail::unexamined_line(diff.unexamined),
      has_no_pairs ? "If one is only a part of the other, name that part with --root-a or --root-b.\n" : "",
      verdict, counted(diff.compared_tensors, "tensor"));
}

void write_diff_totals(JsonWriter& json, const Diff& diff) {
  detail::write_unexamined(json, diff.unexamined);
  json.field("compared_tensors", diff.compared_tensors).key("max_abs").real(diff.max_abs);
  json.key("counts").begin_object();
  for (const auto& [kind, group] : changes_by_kind(diff)) json.field(to_string(kind), group.count);
  json.end_object();
}

}  // namespace

std::string_view to_string(ChangeKind kind) {
  constexpr auto kNames = std::to_array<std::string_view>(
      {"added", "removed", "type", "dtype", "shape", "value", "values", "device", "nans", "code"});
  return kNames.at(static_cast<std::size_t>(kind));
}

bool Diff::equal() const { return std::ranges::none_of(changes, &Change::is_difference); }

std::string to_text(const Diff& diff, bool colour) {
  using Align = Table::Align;
  Table table({Align::left, Align::left, Align::left});
  for (const Change& change : diff.changes)
    table.add(to_string(change.kind), style_of(change)).add(change.path).add(details_of(change));
  return table.render(colour) + verdict_of(diff);
}

std::string to_summary_text(const Diff& diff, bool colour) {
  using Align = Table::Align;
  Table table({Align::left, Align::right, Align::left});
  for (const auto& [kind, group] : changes_by_kind(diff)) {
    table.add(to_string(kind), style_of(*group.example))
        .add(counted(group.count, "path"))
        .add(text("{}{}: {}",
                  group.count == 1             ? ""
                  : kind == ChangeKind::values ? "furthest at "
                                               : "such as ",
                  group.example->path, details_of(*group.example)));
  }
  return table.render(colour) + verdict_of(diff);
}

std::string to_summary_json(const Diff& diff) {
  JsonWriter json;
  json.begin_object().key("equal").boolean(diff.equal());
  write_diff_totals(json, diff);
  return json.end_object().finish();
}

std::string to_json(const Diff& diff) {
  JsonWriter json;
  json.begin_object().key("equal").boolean(diff.equal()).key("changes").begin_array();
  for (const Change& change : diff.changes) {
    json.begin_object().field("path", change.path).field("change", to_string(change.kind));
    if (!change.a.empty()) json.field("a", change.a);
    if (!change.b.empty()) json.field("b", change.b);
    if (const auto& found = change.numbers) {
      json.field("elements", found->elements)
          .field("differing", found->differing)
          .field("nans_a", found->nans_a)
          .field("nans_b", found->nans_b);
      if (!found->by_bits) json.key("max_abs").real(found->max_abs).key("max_rel").real(found->max_rel);
    }
    json.end_object();
  }
  write_diff_totals(json.end_array(), diff);
  return json.end_object().finish();
}

}  // namespace ferry
