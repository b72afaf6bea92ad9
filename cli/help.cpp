// Makes the help pages from the table of commands.
#include "base/table.h"
#include "base/text.h"
#include "command.h"

namespace ferry::cli {
namespace {

using detail::Style;
using detail::styled;
using detail::Table;
using detail::text;

std::string help_heading(std::string_view title, bool colour) {
  return text("\n{}\n", styled(title, Style::bold, colour));
}

std::string examples_section(std::span<const Example> examples, bool colour) {
  std::string out = help_heading("Examples:", colour);
  for (const Example& example : examples) {
    out += text("  {}\n  {}\n", styled(text("# {}", example.purpose), Style::faint, colour), example.line);
  }
  return out;
}

void add_option_row(Table& table, const Option& option) {
  table.add(text("{}{}{}{}{}", option.letter, option.letter.empty() ? "" : ", ", option.name,
                 option.value.empty() ? "" : " ", option.value),
            Style::accent);
  table.add(text("{}{}", option.help, option.repeats ? " Repeatable." : ""));
}

}  // namespace

std::string general_help(std::span<const Command> commands, bool colour) {
  Table table({Table::Align::left, Table::Align::left});
  std::vector<Example> examples;
  for (const Command& command : commands) {
    table.add(command.name, Style::accent).add(command.summary);
    examples.push_back(command.examples.front());
  }
  return text(
      "See and change the devices in PyTorch checkpoints, with no Python.\n\n"
      "{} ferry COMMAND [ARGUMENTS]\n{}{}{}\n"
      "`ferry help COMMAND` explains a command. `ferry --version` prints the version.\n",
      styled("Usage:", Style::bold, colour), help_heading("Commands:", colour), table.render(colour, 2),
      examples_section(examples, colour));
}

std::string command_help(const Command& command, bool colour) {
  Table table({Table::Align::left, Table::Align::left});
  for (const Option& option : command.options) add_option_row(table, option);
  add_option_row(table, kHelpOption);
  return text("{}\n\n{} ferry {} {}\n\n{}\n{}{}{}", command.summary, styled("Usage:", Style::bold, colour),
              command.name, command.usage, command.details, help_heading("Options:", colour),
              table.render(colour, 2), examples_section(command.examples, colour));
}

}  // namespace ferry::cli
