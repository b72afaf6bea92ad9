// Implements `ferry show`.
#include "command.h"
#include "input.h"
#include "terminal.h"

namespace ferry::cli {
namespace {

Exit run_show(const Arguments& arguments) {
  const bool as_json = arguments.has(kJsonOption.name);
  const TreeOptions options{.selectors = {arguments.operands.begin() + 1, arguments.operands.end()},
                            .depth = arguments.depth("show"),
                            .all = as_json || arguments.has("--all")};
  const Checkpoint checkpoint = open_for_reading(arguments.operands.front());
  const Tree tree = checkpoint.tree(options);
  print_new_warnings(checkpoint);
  print_result(as_json ? to_json(tree) : to_text(tree, use_colour()));
  return Exit::done;
}

}  // namespace

Command show_command() {
  return {
      .name = "show",
      .summary = "Print all that a checkpoint holds as a tree, with the size of each part.",
      .usage = "FILE [SELECTOR...] [--depth N] [--all] [--json]",
      .details =
          "Shows plain values, classes, arrays, metadata and tensors, and runs nothing.\n"
          "Long containers are cut short, but never lose a child that holds much of their\n"
          "data. With selectors, the tree starts at what they select.",
      .required = {"FILE"},
      .max_operands = kAnyNumber,
      .options = {{"--depth", "N", "Go N levels down, not as far as a hundred lines allow."},
                  {"--all", "", "Cut no container short. --json implies this."},
                  kJsonOption},
      .examples = {{"What is in this file?", "ferry show model.ckpt"},
                   {"Read the hyper-parameters", "ferry show model.ckpt hyper_parameters"},
                   {"Get one value, for a script",
                    "ferry show model.ckpt epoch --json | jq '.values[0].value'"}},
      .run = run_show,
  };
}

}  // namespace ferry::cli
