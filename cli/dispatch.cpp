// Finds the command that the words name, runs it, and reports its failure.
#include <exception>
#include <new>

#include "base/fail.h"
#include "base/table.h"
#include "base/urls.h"
#include "command.h"
#include "input.h"
#include "interpreter.h"
#include "os/os.h"
#include "terminal.h"

namespace ferry::cli {

std::vector<Command> all_commands() {
  return {devices_command(), ls_command(),    show_command(),   edit_command(), convert_command(),
          diff_command(),    check_command(), verify_command(), run_command(),  completion_command()};
}

namespace {

using detail::escaped;
using detail::text;
using Words = std::span<const std::string_view>;

const Command& find_command(std::span<const Command> commands, std::string_view typed) {
  std::vector<std::string_view> names;
  for (const Command& command : commands) {
    if (command.name == typed) return command;
    names.push_back(command.name);
  }
  const bool is_option = typed.starts_with('-');
  std::string remedy =
      text("The commands are {}.",
           detail::listed(std::vector<std::string>(names.begin(), names.end()), names.size()));
  if (is_option) names.clear();
  names.insert(names.end(), {"help", "--help", "--version"});
  if (const auto likely = detail::closest(detail::lowercase(typed), names)) {
    remedy = text("Did you mean {}?", *likely);
  }
  fail_usage("",
             text("'{}' is not a command{}.", escaped(typed), is_option ? ", and options follow one" : ""),
             remedy);
}

/// Sets `on_error` as soon as the command is known.
Exit dispatch(Words words, Exit& on_error) {
  const std::vector<Command> commands = all_commands();
  if (words.empty()) {
    print_message(general_help(commands, false));
    return Exit::usage;
  }
  if (words[0] == "--version") {
    print_result("ferry " FERRY_VERSION "\n");
    return Exit::done;
  }
  if (words[0] == "help" || words[0] == kHelpOption.name || words[0] == kHelpOption.letter) {
    const bool general = words.size() == 1 || words[1] == "help" || words[1].starts_with('-');
    print_result(general ? general_help(commands, use_colour())
                         : command_help(find_command(commands, words[1]), use_colour()));
    return Exit::done;
  }
  const Command& command = find_command(commands, words[0]);
  on_error = command.on_error;
  const Arguments arguments = parse_arguments(command, words.subspan(1));
  if (!command.passes_on_words && names_a_url(arguments) && !detail::has_url_system())
    restart_with_urls(words, static_cast<int>(on_error));
  if (!arguments.has(kHelpOption.name)) return command.run(arguments);
  print_result(command_help(command, use_colour()));
  return Exit::done;
}

}  // namespace

Exit run_ferry(Words words) {
  detail::os::survive_file_size_limit();
  constexpr auto kOutput = detail::os::Stream::output;
  const detail::TextWidthScope fitted(detail::os::is_terminal(kOutput) ? detail::os::terminal_columns(kOutput)
                                                                       : 0);
  Exit on_error = Exit::failed;
  try {
    return dispatch(words, on_error);
  } catch (const Error& error) {
    print_error(error.what());
    if (error.kind() == ErrorKind::argument) return Exit::usage;
  } catch (const detail::UrlFailure& error) {
    print_error(error.what());
  } catch (const std::bad_alloc&) {
    print_error("out of memory.\n  Close other programs, or raise the memory limit (ulimit -v).");
  } catch (const std::exception& error) {
    print_error(escaped(error.what()));
  }
  return on_error;
}

}  // namespace ferry::cli
