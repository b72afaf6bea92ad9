// Renders a Diff as text and as JSON.
#include <algorithm>
#include <array>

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

}  // namespace

std::string_view to_string(ChangeKind kind) {
  constexpr auto kNames = std::to_array<std::string_view>(
      {"added", "removed", "type", "dtype", "shape", "value", "values", "device", "nans", "code"});
  return kNames.at(static_cast<std::size_t>(kind));
}

bool Diff::equal() const { return std::ranges::none_of(changes, &Change::is_difference); }

std::string to_text(const Diff& diff, bool colour) {
  const auto differences =
      static_cast<std::size_t>(std::ranges::count_if(diff.changes, &Change::is_difference));
  using Align = Table::Align;
  Table table({Align::left, Align::left, Align::left});
  for (const Change& change : diff.changes) {
    table.add(to_string(change.kind), change.is_difference() ? Style::bad : Style::faint)
        .add(change.path)
        .add(details_of(change));
  }
  const auto moved =
      static_cast<std::size_t>(std::ranges::count(diff.changes, ChangeKind::device, &Change::kind));
  std::string summary = differences > 0 ? counted(differences, "difference")
                        : diff.max_abs > 0
                            ? text("No value differs beyond the tolerance (at most {:.3g})", diff.max_abs)
                            : "No value differs";
  if (differences == 0 && !diff.unexamined.empty()) summary += " in what was examined";
  if (moved > 0) summary += text("; {}", counted(moved, "device change"));
  return table.render(colour) + detail::unexamined_line(diff.unexamined) +
         text("{}. Compared {}.\n", summary, counted(diff.compared_tensors, "tensor"));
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
  detail::write_unexamined(json.end_array(), diff.unexamined);
  return json.end_object().finish();
}

}  // namespace ferry
