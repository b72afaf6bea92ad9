// ferry ls
#include <set>

#include "base/devices.h"
#include "base/text.h"
#include "command.h"
#include "graph/inventory.h"
#include "input.h"
#include "ops/device_report.h"
#include "terminal.h"

namespace ferry::cli {
namespace {

void keep_only_on(const Device& wanted, Inventory& inventory) {
  std::set<Device> others;
  std::erase_if(inventory.tensors, [&](const TensorRow& row) {
    if (detail::matches(wanted, row.device)) return false;
    others.insert(row.device);
    return true;
  });
  if (!inventory.tensors.empty() || others.empty()) return;
  std::vector<std::string> names;
  names.reserve(others.size());
  for (const Device& device : others) names.push_back(detail::escaped(device.str()));
  print_warning(detail::text("none of these tensors is on {}. They are on {}.", detail::escaped(wanted.str()),
                             detail::listed(names)));
}

Exit run_ls(const Arguments& arguments) {
  const detail::Document document = open_for_reading(arguments.operands.front());
  Inventory inventory = detail::make_inventory(document, std::span(arguments.operands).subspan(1));
  if (const std::optional<std::string> device = arguments.value("--device")) {
    keep_only_on(detail::parse_device(*device, detail::devices_in(document)), inventory);
  }
  print_result(arguments.has(kJsonOption.name) ? to_json(inventory) : to_text(inventory, use_colour()));
  return Exit::done;
}

}  // namespace

Command ls_command() {
  return {
      .name = "ls",
      .summary = "List tensors with their dtype, shape, device and size.",
      .usage = "FILE [SELECTOR...] [--device DEV] [--json]",
      .details =
          "Reads no tensor data. Notes mark ties, views and strays. A selector is a path as\n"
          "printed here, with * for any text within a segment and ** for any depth. It\n"
          "selects all that is below it, also after a dot.",
      .required = {"FILE"},
      .most_operands = kAnyNumber,
      .options = {{"--device", "DEV", "Only tensors on DEV. Bare `cuda` means every index."}, kJsonOption},
      .examples = {{"List the encoder's tensors", "ferry ls model.ckpt state_dict/encoder"},
                   {"Find what is on the CPU", "ferry ls model.ckpt --device cpu"},
                   {"Every bias, for a script", "ferry ls model.ckpt '**/*.bias' --json"}},
      .run = run_ls,
  };
}

}  // namespace ferry::cli
