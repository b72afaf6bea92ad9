// Tells the strings that a TorchScript program uses as devices from those that only look like one.
//
// Every conversion is printed as a call of `torch.device`, so a string is a device if it can reach such a
// call. It travels through variables, attributes, containers, arguments and results, in any order of the
// statements. Where no declaration gives an object's class, its member stands for every member of that name.
#pragma once

#include <cstddef>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace ferry::detail {

struct ScriptSource {
  std::string module;  ///< This qualifies the names that it defines, as in "__torch__.net".
  std::string code;
};

struct DeviceStrings {
  /// Describes one record of the code.
  struct Source {
    std::set<std::size_t> literals;  ///< The text of each string that becomes a device starts at this offset.
    std::vector<std::pair<std::string, std::string>> attributes;  ///< Each is a class and its attribute.
  };

  std::vector<Source> sources;
  std::set<std::string, std::less<>> keys;  ///< The code looks a device up in a dict with each of these.
};

/// `sources` is all the code of a program, and `file` is the name that error messages use.
[[nodiscard]] DeviceStrings find_device_strings(std::span<const ScriptSource> sources, std::string_view file);

}  // namespace ferry::detail
