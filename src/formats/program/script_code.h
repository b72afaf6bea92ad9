// Finds the devices and the declarations in TorchScript source, as PyTorch prints it. Nothing is compiled.
#pragma once

#include <cstddef>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "graph/program.h"

namespace ferry::detail {

struct ScriptCode {
  /// A place that makes a device, with the patches that would change it. The last patch spells the device.
  struct Site {
    std::size_t line;
    std::vector<Patch> patches;
  };
  struct Mention {
    std::size_t line;
    Device device;
    std::string what{};
  };

  std::vector<Site> sites;
  std::vector<Mention> strings;   ///< These name an accelerator, but are not seen to become a device.
  std::vector<Mention> bindings;  ///< These operators and packed weights need one type of device.
  std::map<std::string, ScriptClass> classes;
  bool computes_devices = false;  ///< If true, it makes a device from something other than a literal.
};

/// `file` is the name that error messages use.
[[nodiscard]] ScriptCode scan_script(std::string_view code, std::string_view file);

/// Returns the module that a record such as "code/__torch__/net.py" defines, which is "__torch__.net".
[[nodiscard]] std::string script_module_name(std::string_view record);

/// Returns a qualified name without the `___torch_mangle_N` parts. They tell the variants of a class apart,
/// and their numbers depend on what else the process had compiled.
[[nodiscard]] std::string demangled(std::string_view name);

/// Returns true for a character of a dotted name.
[[nodiscard]] bool is_name_character(char c);

/// Returns true if a device's name can stand in code and in JSON without any escaping.
[[nodiscard]] bool is_plain_tag(std::string_view tag);

}  // namespace ferry::detail
