// What a command is. Parsing and help are both driven by these descriptions.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace ferry::cli {

enum class Exit : std::uint8_t { done = 0, failed = 1, usage = 2 };

struct Option {
  std::string_view name;   ///< With its dashes: "--map".
  std::string_view value;  ///< As help shows it: "FROM=TO". Empty if the option takes none.
  std::string_view help;
  bool repeats = false;
  std::string_view letter{};  ///< The short form, if any: "-o".
};

inline constexpr Option kHelpOption{"--help", "", "Show this help.", false, "-h"};
inline constexpr Option kJsonOption{"--json", "", "Print JSON in place of the text."};

struct Example {
  std::string_view purpose;
  std::string_view line;
};

struct Arguments {
  std::vector<std::string> operands;
  std::vector<std::pair<std::string_view, std::string>> options;  ///< Long name and value, in order.

  [[nodiscard]] bool has(std::string_view name) const { return value(name).has_value(); }
  [[nodiscard]] std::optional<std::string> value(std::string_view name) const;
  [[nodiscard]] std::vector<std::string> values(std::string_view name) const;
};

inline constexpr std::size_t kAnyNumber = std::numeric_limits<std::size_t>::max();

struct Command {
  std::string_view name;
  std::string_view summary;
  std::string_view usage;  ///< What follows the name.
  std::string_view details;
  std::vector<std::string_view> required;  ///< The names of the operands that must be given.
  std::size_t most_operands;
  std::vector<Option> options;
  std::vector<Example> examples;
  /// An Error that it throws is printed. ErrorKind::argument means wrong usage.
  Exit (*run)(const Arguments&);
  Exit on_error = Exit::failed;
};

// One file each.
[[nodiscard]] Command ls_command();
[[nodiscard]] Command devices_command();
[[nodiscard]] Command edit_command();
[[nodiscard]] Command convert_command();
[[nodiscard]] Command diff_command();
[[nodiscard]] Command verify_command();
[[nodiscard]] Command completion_command();

[[nodiscard]] std::vector<Command> all_commands();

/// Throws ErrorKind::argument for wrong usage. With `--help` among the words, that is all that it returns.
[[nodiscard]] Arguments parse_arguments(const Command& command, std::span<const std::string_view> words);

/// Throws ErrorKind::argument, and points to the command's help.
[[noreturn]] void fail_usage(std::string_view command, std::string_view cause, std::string_view remedy = {});

[[nodiscard]] std::string general_help(std::span<const Command> commands, bool colour);
[[nodiscard]] std::string command_help(const Command& command, bool colour);

}  // namespace ferry::cli
