// Parses command lines. Unlike getopt_long it takes no abbreviations, which a new flag would break.
#include <algorithm>
#include <charconv>

#include "base/fail.h"
#include "command.h"

namespace ferry::cli {
namespace {

using detail::escaped;
using detail::text;

const Option* find_option(const Command& command, std::string_view name) {
  const auto found = std::ranges::find_if(command.options, [name](const Option& option) {
    return option.name == name || (!option.letter.empty() && option.letter == name);
  });
  return found == command.options.end() ? nullptr : &*found;
}

[[noreturn]] void fail_unknown_option(const Command& command, std::string_view typed) {
  const std::string_view word = typed.substr(std::min(typed.find_first_not_of('-'), typed.size()));
  std::vector<std::string_view> names{kHelpOption.name.substr(2)};
  for (const Option& option : command.options) names.push_back(option.name.substr(2));
  std::optional<std::string_view> likely = detail::closest(word, names);
  for (const std::string_view name : names) {
    if (!likely && word.size() > 1 && (name.starts_with(word) || word.starts_with(name))) likely = name;
  }
  fail_usage(
      command.name, text("{} has no option {}.", command.name, escaped(typed)),
      likely ? text("Did you mean --{}?", *likely) : "Write -- before a name that starts with a dash.");
}

/// Takes an option, and its value if that is the next word, off the front of `words`.
void take_option(const Command& command, std::span<const std::string_view>& words, Arguments& arguments) {
  const std::string_view word = words.front();
  words = words.subspan(1);
  const std::string_view name = word.substr(0, word.find('='));
  const Option* option = find_option(command, name);
  if (option == nullptr) fail_unknown_option(command, name);

  std::string_view value;
  if (name.size() < word.size()) {
    if (option->value.empty()) fail_usage(command.name, text("{} takes no value.", name));
    value = word.substr(name.size() + 1);
  } else if (!option->value.empty() && !words.empty() && find_option(command, words.front()) == nullptr) {
    value = words.front();
    words = words.subspan(1);
  }
  if (!option->value.empty() && value.empty()) {
    fail_usage(command.name, text("{0} needs a value: {0} {1}.", name, option->value));
  }
  if (!option->value.empty() && !option->repeats && arguments.has(option->name)) {
    fail_usage(command.name, text("{} can be given only once.", name));
  }
  arguments.options.emplace_back(option->name, value);
}

void check_operands(const Command& command, const std::vector<std::string>& operands) {
  if (operands.size() < command.required.size()) {
    fail_usage(command.name, text("{} needs {}.", command.name, command.required[operands.size()]),
               text("Usage: ferry {} {}", command.name, command.usage));
  }
  if (operands.size() > command.max_operands) {
    fail_usage(
        command.name,
        text("'{}' is one argument too many for {}.", escaped(operands[command.max_operands]), command.name),
        text("Usage: ferry {} {}", command.name, command.usage));
  }
}

}  // namespace

std::optional<std::string> Arguments::value(std::string_view name) const {
  for (const auto& [given, content] : options) {
    if (given == name) return content;
  }
  return std::nullopt;
}

std::vector<std::string> Arguments::values(std::string_view name) const {
  std::vector<std::string> found;
  for (const auto& [given, content] : options) {
    if (given == name) found.push_back(content);
  }
  return found;
}

std::optional<std::size_t> Arguments::depth(std::string_view command) const {
  const std::optional<std::string> typed = value("--depth");
  if (!typed) return std::nullopt;
  std::size_t levels = 0;
  const char* end = typed->data() + typed->size();
  if (std::from_chars(typed->data(), end, levels).ptr != end || levels == 0)
    fail_usage(command, text("--depth needs a whole number from 1 up, not '{}'.", escaped(*typed)));
  return levels;
}

Arguments parse_arguments(const Command& command, std::span<const std::string_view> words) {
  const auto asks_for_help = [](std::string_view w) {
    return w == kHelpOption.name || w == kHelpOption.letter;
  };
  Arguments help{{}, {{kHelpOption.name, ""}}};
  if (!command.passes_on_words && std::any_of(words.begin(), std::ranges::find(words, "--"), asks_for_help))
    return help;
  Arguments arguments;
  while (!words.empty() && words.front() != "--") {
    if (asks_for_help(words.front())) return help;
    if (words.front().size() > 1 && words.front().starts_with('-')) {
      take_option(command, words, arguments);
    } else if (command.passes_on_words) {
      arguments.operands.assign(words.begin(), words.end());
      words = {};
    } else {
      arguments.operands.emplace_back(words.front());
      words = words.subspan(1);
    }
  }
  if (!words.empty()) arguments.operands.insert(arguments.operands.end(), words.begin() + 1, words.end());
  check_operands(command, arguments.operands);
  return arguments;
}

void fail_usage(std::string_view command, std::string_view cause, std::string_view remedy) {
  detail::fail(ErrorKind::argument, cause,
               text("{}{}See `ferry {}{}--help`.", remedy, remedy.empty() ? "" : "\n", command,
                    command.empty() ? "" : " "));
}

}  // namespace ferry::cli
