// Implements `ferry completion`, which makes its scripts from the table of commands.
#include "base/text.h"
#include "command.h"
#include "terminal.h"

namespace ferry::cli {
namespace {

using detail::shell_quoted;
using detail::text;

/// Returns the likely values for a placeholder such as "DEV". Anything else completes as a file name.
std::string_view usual_values(std::string_view name) {
  if (name == "DEV") return "cpu cuda cuda:0 mps meta";
  if (name == "DTYPE") return "float64 float32 float16 bfloat16";
  if (name == "FORMAT") return "torch safetensors";
  return name == "SHELL" ? "bash zsh fish" : "";
}

std::string bash_script(const std::vector<Command>& commands) {
  std::string names;
  std::string cases;
  for (const Command& command : commands) {
    names += text("{} ", command.name);
    std::string options;
    for (const Option& option : command.options) {
      options += text("{} ", option.name);
      if (const std::string_view values = usual_values(option.value); !values.empty()) {
        cases += text("    {}:{}:*) words='{}' ;;\n", command.name, option.name, values);
      }
    }
    cases += text("    {}:*:-*) words='{}--help' ;;\n", command.name, options);
    if (const std::string_view values = usual_values(command.required.front()); !values.empty()) {
      cases += text("    {}:*) words='{}' ;;\n", command.name, values);
    }
  }
  return text(R"(_ferry() {{
  local word=${{COMP_WORDS[COMP_CWORD]}} before=${{COMP_WORDS[COMP_CWORD-1]}} words=
  # bash splits --option=value into three words.
  if [ "$word" = = ]; then word=; elif [ "$before" = = ]; then before=${{COMP_WORDS[COMP_CWORD-2]}}; fi
  if [ "$COMP_CWORD" = 1 ] || [ "${{COMP_WORDS[1]}}" = help ]; then
    words='{}help --help --version'
  else case "${{COMP_WORDS[1]}}:$before:$word" in
{}  esac; fi
  COMPREPLY=($(compgen -W "$words" -- "$word"))
}}
complete -o default -F _ferry ferry
)",
              names, cases);
}

std::string fish_script(const std::vector<Command>& commands) {
  std::string out;
  for (const Command& command : commands) {
    out += text("complete -c ferry -n __fish_use_subcommand -f -a {} -d {}\n", command.name,
                shell_quoted(command.summary));
    const std::string within = text("complete -c ferry -n '__fish_seen_subcommand_from {}'", command.name);
    if (const std::string_view values = usual_values(command.required.front()); !values.empty())
      out += text("{} -f -a '{}'\n", within, values);
    for (const Option& option : command.options) {
      const std::string_view values = usual_values(option.value);
      const std::string takes = !values.empty()        ? text(" -x -a '{}'", values)
                                : option.value.empty() ? ""
                                                       : " -r";
      out += text("{} -l {}{} -d {}\n", within, option.name.substr(2), takes, shell_quoted(option.help));
    }
  }
  return out;
}

Exit run_completion(const Arguments& arguments) {
  const std::string& shell = arguments.operands.front();
  if (shell != "bash" && shell != "zsh" && shell != "fish") {
    fail_usage("completion", text("there is no completion for '{}'.", detail::escaped(shell)),
               "Choose bash, zsh or fish.");
  }
  const std::string preamble =
      shell == "zsh"
          ? "autoload -U +X compinit bashcompinit\n(( $+functions[compdef] )) || compinit\nbashcompinit\n"
          : "";
  print_result(shell == "fish" ? fish_script(all_commands()) : preamble + bash_script(all_commands()));
  return Exit::done;
}

}  // namespace

Command completion_command() {
  return {
      .name = "completion",
      .summary = "Print the script that makes a shell complete ferry's words.",
      .usage = "SHELL",
      .details = "SHELL is bash, zsh or fish. Add the line below to its start-up file.",
      .required = {"SHELL"},
      .max_operands = 1,
      .options = {},
      .examples = {{"In ~/.bashrc, and likewise in ~/.zshrc", "source <(ferry completion bash)"},
                   {"In config.fish", "ferry completion fish | source"}},
      .run = run_completion,
  };
}

}  // namespace ferry::cli
