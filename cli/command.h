// Describes a command. Parsing and help are both driven by these descriptions.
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
  std::string_view name;   ///< The name includes its dashes, as in "--map".
  std::string_view value;  ///< Help shows this, as in "FROM=TO". It is empty if the option takes no value.
  std::string_view help;
  bool repeats = false;
  std::string_view letter{};  ///< This is the short form, such as "-o", if there is one.
};

inline constexpr Option kHelpOption{"--help", "", "Show this help.", false, "-h"};
inline constexpr Option kJsonOption{"--json", "", "Print JSON in place of the text."};

struct Example {
  std::string_view purpose;
  std::string_view line;
};

struct Arguments {
  std::vector<std::string> operands;
  /// Each pair is an option's long name and its value, in the order given.
  std::vector<std::pair<std::string_view, std::string>> options;

  [[nodiscard]] bool has(std::string_view name) const { return value(name).has_value(); }
  [[nodiscard]] std::optional<std::string> value(std::string_view name) const;
  [[nodiscard]] std::vector<std::string> values(std::string_view name) const;
  /// Returns the value of `--depth`. Throws ErrorKind::argument unless it is a whole number from 1 up.
  [[nodiscard]] std::optional<std::size_t> depth(std::string_view command) const;
};

inline constexpr std::size_t kAnyNumber = std::numeric_limits<std::size_t>::max();

struct Command {
  std::string_view name;
  std::string_view summary;
  std::string_view usage;  ///< This follows the command's name in the usage line.
  std::string_view details;
  std::vector<std::string_view> required;  ///< These name the operands that must be given.
  std::size_t max_operands;
  std::vector<Option> options;
  std::vector<Example> examples;
  /// Runs the command. An Error that it throws is printed, and ErrorKind::argument means wrong usage.
  Exit (*run)(const Arguments&);
  Exit on_error = Exit::failed;
  /// If this is set, the first operand ends the options. The words after it are another program's.
  bool passes_on_words = false;
};

// Each command is defined in a file of its own.
[[nodiscard]] Command ls_command();
[[nodiscard]] Command show_command();
[[nodiscard]] Command check_command();
[[nodiscard]] Command devices_command();
[[nodiscard]] Command edit_command();
[[nodiscard]] Command convert_command();
[[nodiscard]] Command diff_command();
[[nodiscard]] Command verify_command();
[[nodiscard]] Command run_command();
[[nodiscard]] Command completion_command();

[[nodiscard]] std::vector<Command> all_commands();

/// Does all that the program does, given the words after its name.
[[nodiscard]] Exit run_ferry(std::span<const std::string_view> words);

/// Throws ErrorKind::argument for wrong usage. If `--help` is among the words, the result holds only that
/// option.
[[nodiscard]] Arguments parse_arguments(const Command& command, std::span<const std::string_view> words);

/// Throws ErrorKind::argument, and points to the command's help.
[[noreturn]] void fail_usage(std::string_view command, std::string_view cause, std::string_view remedy = {});

[[nodiscard]] std::string general_help(std::span<const Command> commands, bool colour);
[[nodiscard]] std::string command_help(const Command& command, bool colour);

}  // namespace ferry::cli
