// Implements `ferry check`.
#include <algorithm>

#include "base/devices.h"
#include "base/text.h"
#include "base/urls.h"
#include "command.h"
#include "input.h"
#include "long_work.h"
#include "terminal.h"

namespace ferry::cli {
namespace {

/// A server that fails stops the check of its own files only.
CheckReport check_operand(const std::string& operand, const CheckOptions& options) {
  const std::filesystem::path path = input_path(operand);
  try {
    return check(path, options);
  } catch (const detail::UrlFailure& error) {
    return {.files = {{.name = detail::escaped(path.string()),
                       .violations = {{CheckRule::readable, {}, error.what()}}}}};
  }
}

Exit run_check(const Arguments& arguments) {
  CheckOptions options{.no_strays = arguments.has("--no-strays"),
                       .finite = arguments.has("--finite"),
                       .weights_only = arguments.has("--weights-only"),
                       .ignore = arguments.values("--ignore")};
  for (const std::string& typed : arguments.values("--only")) {
    if (typed.find(',') != std::string::npos)
      fail_usage("check", "--only takes one device.", "Repeat it, as in --only cpu --only cuda.");
    options.only.push_back(detail::parse_device(typed, {}));
  }
  CheckReport all;
  run_long_work("Checking", [&](const Progress& progress) {
    options.progress = progress;
    for (const std::string& operand : arguments.operands) {
      CheckReport report = check_operand(operand, options);
      std::ranges::move(report.files, std::back_inserter(all.files));
      std::ranges::move(report.unexamined, std::back_inserter(all.unexamined));
    }
  });
  print_result(arguments.has(kJsonOption.name) ? to_json(all) : to_text(all, use_colour()));
  return all.passed() ? Exit::done : Exit::failed;
}

}  // namespace

Command check_command() {
  return {
      .name = "check",
      .summary = "Fail if any file breaks a rule, as a gate in CI.",
      .usage = "FILE... [RULES] [--json]",
      .details =
          "Gives one row to each file, and to each checkpoint in and below a folder. It\n"
          "always checks the checksums. The exit status is 1 if any file cannot be read or\n"
          "breaks a rule, and the paths that do so are named.",
      .required = {"FILE"},
      .max_operands = kAnyNumber,
      .options = {{"--only", "DEV", "Allow only this device, in code too.", true},
                  {"--no-strays", "", "Allow no tensor away from its weights."},
                  {"--finite", "", "Allow no NaN or infinity in a tensor or an array."},
                  {"--weights-only", "", "Require that torch.load(weights_only=True) accepts it."},
                  {"--ignore", "SELECTOR", "Exempt this from the first three rules.", true},
                  kJsonOption},
      .examples = {{"Gate a release for hosts with no GPU",
                    "ferry check . --only cpu --finite --weights-only"},
                   {"Find the first checkpoint that diverged", "ferry check checkpoints/*.ckpt --finite"}},
      .run = run_check,
  };
}

}  // namespace ferry::cli
