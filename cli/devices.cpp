// Implements `ferry devices`.
#include "command.h"
#include "input.h"
#include "terminal.h"

namespace ferry::cli {
namespace {

Exit run_devices(const Arguments& arguments) {
  const Checkpoint checkpoint = open_for_reading(arguments.operands.front());
  const DeviceReport report = checkpoint.device_report();
  print_new_warnings(checkpoint);
  print_result(arguments.has(kJsonOption.name) ? to_json(report) : to_text(report, use_colour()));
  return Exit::done;
}

}  // namespace

Command devices_command() {
  return {
      .name = "devices",
      .summary = "Show what is on which device, what is odd, and how to fix it.",
      .usage = "FILE [--json]",
      .details =
          "Counts tensors and bytes per device and section. Lists strays (tensors that are\n"
          "away from the weights they belong with), stored devices, and small views that\n"
          "drag a large storage along. Ends with `ferry edit` commands to choose from.",
      .required = {"FILE"},
      .max_operands = 1,
      .options = {kJsonOption},
      .examples = {{"What is where, and what is odd?", "ferry devices model.ckpt"},
                   {"Every stray, for a script", "ferry devices model.ckpt --json | jq -r '.strays[].path'"}},
      .run = run_devices,
  };
}

}  // namespace ferry::cli
