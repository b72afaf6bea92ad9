// Implements `ferry ls`.
#include <algorithm>
#include <array>
#include <set>

#include "base/devices.h"
#include "base/text.h"
#include "base/urls.h"
#include "command.h"
#include "input.h"
#include "long_work.h"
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

ListOptions read_layout(const Arguments& arguments) {
  const std::string order = arguments.value("--sort").value_or("");
  if (!order.empty() && order != "size")
    fail_usage("ls", detail::text("ls cannot sort by '{}'.", detail::escaped(order)),
               "It takes --sort size.");
  const std::array<std::string_view, 3> tables{"--stats", "--depth", "--by-dtype"};
  if (std::ranges::count_if(tables, [&](std::string_view name) { return arguments.has(name); }) > 1)
    fail_usage("ls", "--stats, --depth and --by-dtype each make another table.", "Choose one of them.");
  return {.fold = arguments.has("--fold"),
          .by_size = !order.empty(),
          .depth = arguments.depth("ls"),
          .by_dtype = arguments.has("--by-dtype"),
          .colour = use_colour()};
}

Exit run_ls(const Arguments& arguments) {
  const ListOptions layout = read_layout(arguments);
  const Checkpoint checkpoint = open_for_reading(arguments.operands.front());
  const std::vector<std::string> selectors(arguments.operands.begin() + 1, arguments.operands.end());
  Inventory inventory;
  if (arguments.has("--stats")) {
    run_long_work("Reading",
                  [&](const Progress& progress) { inventory = checkpoint.statistics(selectors, progress); });
  } else {
    inventory = checkpoint.inventory(selectors);
  }
  print_new_warnings(checkpoint);
  const bool has_tensors = !inventory.tensors.empty();
  if (const std::optional<std::string> device = arguments.value("--device")) {
    keep_only_on(detail::parse_device(*device, checkpoint.devices()), inventory);
    inventory.other_data.clear();
  }
  if (arguments.has(kJsonOption.name)) {
    print_result(to_json(inventory, layout));
    return Exit::done;
  }
  print_result(to_text(inventory, layout));
  if (has_tensors || layout.depth) return Exit::done;
  std::string command = "ferry show";
  for (const std::string& operand : arguments.operands)
    command += ' ' + (detail::is_url_text(operand) ? "URL" : detail::shell_quoted(operand));
  print_result(detail::text("To see the values that are not tensors:\n  {}\n", command));
  return Exit::done;
}

}  // namespace

Command ls_command() {
  return {
      .name = "ls",
      .summary = "List tensors with their dtype, shape, device and size.",
      .usage = "FILE [SELECTOR...] [OPTIONS]",
      .details =
          "Reads no tensor data, except with --stats. Notes mark ties, views and strays. A\n"
          "selector is a path as printed here, with * for any text within a segment and **\n"
          "for any depth. It selects all that is below it, also after a dot.",
      .required = {"FILE"},
      .max_operands = kAnyNumber,
      .options = {{"--device", "DEV", "Only tensors on DEV. Bare `cuda` means every index."},
                  {"--depth", "N", "Sum up by subtree, N levels deep."},
                  {"--by-dtype", "", "Sum up by dtype."},
                  {"--fold", "", "Join repeated layers into one line."},
                  {"--sort", "size", "Put the largest first."},
                  {"--stats", "", "Give the minimum, maximum, mean, NaNs and infinities."},
                  kJsonOption},
      .examples = {{"List the encoder's tensors", "ferry ls model.ckpt state_dict/encoder"},
                   {"See where the bytes are", "ferry ls model.ckpt --depth 2"},
                   {"Read a large model at a glance", "ferry ls model.ckpt --fold --sort size"},
                   {"Find a NaN", "ferry ls model.ckpt --stats --fold"},
                   {"Find what is on the CPU", "ferry ls model.ckpt --device cpu"},
                   {"Every bias, for a script", "ferry ls model.ckpt '**/*.bias' --json"}},
      .run = run_ls,
  };
}

}  // namespace ferry::cli
