// Implements `ferry devices`.
#include "base/text.h"
#include "command.h"
#include "input.h"
#include "terminal.h"

namespace ferry::cli {
namespace {

constexpr Option kHtmlOption{"--html", "OUT", "Also write a page with a treemap and a searchable tree."};

Exit run_devices(const Arguments& arguments) {
  const std::optional<std::string> page = arguments.value(kHtmlOption.name);
  if (page == "-" || page == "") {
    fail_usage("devices", "--html needs the name of a file.",
               "To send the page to standard output, use --html /dev/stdout.");
  }
  const Checkpoint checkpoint = open_for_reading(arguments.operands.front());
  const std::filesystem::path out = page ? file_path(*page) : std::filesystem::path();
  // With `--html /dev/stdout` the report must not end up inside the page.
  const bool output_is_taken = page && detail::os::is_standard_output(out);
  const DeviceReport report = page ? checkpoint.save_html(out) : checkpoint.device_report();
  print_new_warnings(checkpoint);
  if (output_is_taken) return Exit::done;
  print_result(arguments.has(kJsonOption.name) ? to_json(report) : to_text(report, use_colour()));
  if (page) print_message(detail::text("Wrote {}.\n", detail::escaped(out.string())));
  return Exit::done;
}

}  // namespace

Command devices_command() {
  return {
      .name = "devices",
      .summary = "Show what is on which device, what is odd, and how to fix it.",
      .usage = "FILE [--json] [--html OUT]",
      .details =
          "Counts tensors and bytes per device and section. Lists strays (tensors that are\n"
          "away from the weights they belong with), stored devices, and small views that\n"
          "drag a large storage along. Ends with `ferry edit` commands to choose from.",
      .required = {"FILE"},
      .max_operands = 1,
      .options = {kJsonOption, kHtmlOption},
      .examples = {{"What is where, and what is odd?", "ferry devices model.ckpt"},
                   {"The same as a picture, for a browser", "ferry devices model.ckpt --html model.html"},
                   {"Every stray, for a script", "ferry devices model.ckpt --json | jq -r '.strays[].path'"}},
      .run = run_devices,
  };
}

}  // namespace ferry::cli
