// Implements `ferry diff`.
#include <algorithm>
#include <cmath>

#include "base/text.h"
#include "command.h"
#include "input.h"
#include "long_work.h"
#include "terminal.h"

namespace ferry::cli {
namespace {

using detail::text;

double tolerance(const Arguments& arguments, std::string_view option) {
  const std::string typed = arguments.value(option).value_or("0");
  const double value = detail::parse_real(typed).value_or(-1);
  if (!std::isfinite(value) || value < 0) {
    fail_usage("diff",
               text("{} needs a number that is not negative, not '{}'.", option, detail::escaped(typed)),
               "For example: 1e-6");
  }
  return value;
}

Exit run_diff(const Arguments& arguments) {
  DiffOptions options{.selectors = {arguments.operands.begin() + 2, arguments.operands.end()},
                      .atol = tolerance(arguments, "--atol"),
                      .rtol = tolerance(arguments, "--rtol"),
                      .root_a = arguments.value("--root-a"),
                      .root_b = arguments.value("--root-b")};
  const Checkpoint a = open_for_reading(arguments.operands[0]);
  const Checkpoint b = open_for_reading(arguments.operands[1]);
  Diff diff;
  run_long_work("Comparing", [&](const Progress& progress) {
    options.progress = progress;
    diff = a.diff(b, options);
  });
  const bool as_json = arguments.has(kJsonOption.name);
  if (arguments.has("--summary")) {
    print_result(as_json ? to_summary_json(diff) : to_summary_text(diff, use_colour()));
  } else {
    print_result(as_json ? to_json(diff) : to_text(diff, use_colour()));
  }
  return diff.equal() ? Exit::done : Exit::failed;
}

}  // namespace

Command diff_command() {
  return {
      .name = "diff",
      .summary = "Compare two checkpoints, of any formats, value by value.",
      .usage = "A B [SELECTOR...] [--root-a PATH] [--root-b PATH] [OPTIONS]",
      .details =
          "A number differs if |a - b| > atol + rtol * |b|. Device changes are shown, but\n"
          "do not count. Exit status: 0 if nothing differs, 1 if anything does, 2 for any\n"
          "trouble. Selectors and the paths that are printed start at the two roots.",
      .required = {"A", "B"},
      .max_operands = kAnyNumber,
      .options = {{"--atol", "X", "Absolute tolerance. By default 0."},
                  {"--rtol", "X", "Relative tolerance. By default 0."},
                  {"--root-a", "PATH", "Compare only this part of A, such as state_dict."},
                  {"--root-b", "PATH", "Compare only this part of B."},
                  {"--summary", "", "Print one line for each kind of change."},
                  kJsonOption},
      .examples = {{"Prove that a remap changed no value", "ferry diff model.ckpt deploy.ckpt"},
                   {"How far the encoder has moved", "ferry diff before.pt after.pt state_dict/encoder"},
                   {"Prove that a conversion changed nothing",
                    "ferry diff model.ckpt model.safetensors --root-a state_dict --summary"}},
      .run = run_diff,
      .on_error = Exit::usage,
  };
}

}  // namespace ferry::cli
