// Implements `ferry ls`.
#include <charconv>
#include <set>

#include "base/devices.h"
#include "base/text.h"
#include "command.h"
#include "input.h"
#include "subtrees.h"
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

std::optional<std::size_t> read_depth(const Arguments& arguments) {
  const std::optional<std::string> typed = arguments.value("--depth");
  if (!typed) return std::nullopt;
  std::size_t depth = 0;
  const char* end = typed->data() + typed->size();
  if (std::from_chars(typed->data(), end, depth).ptr != end || depth == 0) {
    fail_usage("ls",
               detail::text("--depth needs a whole number from 1 up, not '{}'.", detail::escaped(*typed)));
  }
  return depth;
}

Exit run_ls(const Arguments& arguments) {
  const std::optional<std::size_t> depth = read_depth(arguments);
  const Checkpoint checkpoint = open_for_reading(arguments.operands.front());
  Inventory inventory = checkpoint.inventory({arguments.operands.begin() + 1, arguments.operands.end()});
  print_new_warnings(checkpoint);
  if (const std::optional<std::string> device = arguments.value("--device")) {
    keep_only_on(detail::parse_device(*device, checkpoint.devices()), inventory);
  }
  const bool as_json = arguments.has(kJsonOption.name);
  print_result(depth     ? describe_subtrees(inventory, *depth, as_json)
               : as_json ? to_json(inventory)
                         : to_text(inventory, use_colour()));
  return Exit::done;
}

}  // namespace

Command ls_command() {
  return {
      .name = "ls",
      .summary = "List tensors with their dtype, shape, device and size.",
      .usage = "FILE [SELECTOR...] [--device DEV] [--depth N] [--json]",
      .details =
          "Reads no tensor data. Notes mark ties, views and strays. A selector is a path as\n"
          "printed here, with * for any text within a segment and ** for any depth. It\n"
          "selects all that is below it, also after a dot.",
      .required = {"FILE"},
      .max_operands = kAnyNumber,
      .options = {{"--device", "DEV", "Only tensors on DEV. Bare `cuda` means every index."},
                  {"--depth", "N", "Sum up by subtree, N levels deep."},
                  kJsonOption},
      .examples = {{"List the encoder's tensors", "ferry ls model.ckpt state_dict/encoder"},
                   {"See where the bytes are", "ferry ls model.ckpt --depth 2"},
                   {"Find what is on the CPU", "ferry ls model.ckpt --device cpu"},
                   {"Every bias, for a script", "ferry ls model.ckpt '**/*.bias' --json"}},
      .run = run_ls,
  };
}

}  // namespace ferry::cli
