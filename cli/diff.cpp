// ferry diff
#include "ops/diff.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "base/json_writer.h"
#include "base/table.h"
#include "base/text.h"
#include "command.h"
#include "input.h"
#include "long_work.h"
#include "terminal.h"

namespace ferry::cli {
namespace {

using detail::Change;
using detail::counted;
using detail::text;

double tolerance(const Arguments& arguments, std::string_view option) {
  const std::string typed = arguments.value(option).value_or("0");
  double value = -1;
  const char* end = std::from_chars(typed.data(), typed.data() + typed.size(), value).ptr;
  if (end != typed.data() + typed.size() || !std::isfinite(value) || value < 0) {
    fail_usage("diff",
               text("{} needs a number that is not negative, not '{}'.", option, detail::escaped(typed)),
               "For example: 1e-6");
  }
  return value;
}

std::string details_of(const Change& change) {
  if (!change.numbers)
    return change.a.empty() || change.b.empty() ? change.a + change.b : text("{} -> {}", change.a, change.b);
  const detail::ValueDifference& found = *change.numbers;
  if (found.differing == 0) return counted(found.nans_a, "NaN") + " in the same places of both";
  std::string out = text("{} of {} differ", found.differing, found.count);
  if (found.largest_absolute > 0)
    out += text(", by at most {:.3g} (relative {:.3g})", found.largest_absolute, found.largest_relative);
  if (found.nans_a + found.nans_b > 0) out += text("; NaNs {} -> {}", found.nans_a, found.nans_b);
  return out;
}

std::string diff_text(const detail::Diff& diff, std::size_t differences) {
  using Align = detail::Table::Align;
  detail::Table table({Align::left, Align::left, Align::left});
  for (const Change& change : diff.changes) {
    table.add(to_string(change.what), change.counts() ? detail::Style::bad : detail::Style::faint)
        .add(change.path)
        .add(details_of(change));
  }
  const auto moved =
      static_cast<std::size_t>(std::ranges::count(diff.changes, Change::What::device, &Change::what));
  std::string summary =
      differences > 0 ? counted(differences, "difference")
      : diff.largest_absolute > 0
          ? text("No value differs beyond the tolerance (at most {:.3g})", diff.largest_absolute)
          : "No value differs";
  if (moved > 0) summary += text("; {}", counted(moved, "device change"));
  return table.render(use_colour()) +
         text("{}. Compared {}.\n", summary, counted(diff.compared_tensors, "tensor"));
}

std::string diff_json(const detail::Diff& diff, std::size_t differences) {
  detail::JsonWriter json;
  json.begin_object().key("equal").boolean(differences == 0).key("changes").begin_array();
  for (const Change& change : diff.changes) {
    json.begin_object().field("path", change.path).field("change", to_string(change.what));
    if (!change.a.empty()) json.field("a", change.a);
    if (!change.b.empty()) json.field("b", change.b);
    if (const auto& found = change.numbers) {
      json.field("elements", found->count)
          .field("differing", found->differing)
          .field("nans_a", found->nans_a)
          .field("nans_b", found->nans_b);
      if (!found->by_bits)
        json.key("max_abs").real(found->largest_absolute).key("max_rel").real(found->largest_relative);
    }
    json.end_object();
  }
  return json.end_array().end_object().finish();
}

Exit run_diff(const Arguments& arguments) {
  const detail::Tolerance allowed{tolerance(arguments, "--atol"), tolerance(arguments, "--rtol")};
  const detail::Document a = open_for_reading(arguments.operands[0]);
  const detail::Document b = open_for_reading(arguments.operands[1]);
  detail::Diff diff;
  run_long_work("Comparing", [&](const Progress& progress) {
    diff = detail::diff_documents(a, b, std::span(arguments.operands).subspan(2), allowed, progress);
  });
  const auto differences = static_cast<std::size_t>(std::ranges::count_if(diff.changes, &Change::counts));
  print_result(arguments.has(kJsonOption.name) ? diff_json(diff, differences) : diff_text(diff, differences));
  return differences == 0 ? Exit::done : Exit::failed;
}

}  // namespace

Command diff_command() {
  return {
      .name = "diff",
      .summary = "Compare two checkpoints, of any formats, value by value.",
      .usage = "A B [SELECTOR...] [--atol X] [--rtol X] [--json]",
      .details =
          "A number differs if |a - b| > atol + rtol * |b|. Device changes are shown, but\n"
          "do not count. Exit status: 0 if nothing differs, 1 if anything does, 2 for any\n"
          "trouble.",
      .required = {"A", "B"},
      .most_operands = kAnyNumber,
      .options = {{"--atol", "X", "Absolute tolerance. By default 0."},
                  {"--rtol", "X", "Relative tolerance. By default 0."},
                  kJsonOption},
      .examples = {{"Prove that a remap changed no value", "ferry diff model.ckpt deploy.ckpt"},
                   {"How far the encoder has moved", "ferry diff before.pt after.pt state_dict/encoder"}},
      .run = run_diff,
      .on_error = Exit::usage,
  };
}

}  // namespace ferry::cli
