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
  /// A string that names a device, but is not the direct argument of `torch.device`.
  struct Literal {
    std::size_t line;
    std::size_t offset;  ///< Its text starts here.
    Patch patch;
    bool is_whole;  ///< If false, it is only the start of a name, and the patch cannot replace it.
  };
  /// An operator or packed weights that need one type of device.
  struct Binding {
    std::size_t line;
    Device type;
    std::string what;
  };

  std::vector<Site> sites;
  std::vector<Literal> literals;
  std::vector<Binding> bindings;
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

/// Returns true if a device's name can stand in code and in JSON without any escaping.
[[nodiscard]] bool is_plain_tag(std::string_view tag);

}  // namespace ferry::detail
