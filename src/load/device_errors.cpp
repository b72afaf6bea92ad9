#include "load/device_errors.h"

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <vector>

#include "base/text.h"

namespace ferry::detail {
namespace {

using Words = std::vector<std::string_view>;

/// Searches `message` for `phrase`, in which each `*` stands for one word. Returns those words if it is
/// there. This is no std::regex, which can overflow the stack on a long message.
std::optional<Words> find_phrase(std::string_view message, std::string_view phrase) {
  const std::string_view opening = phrase.substr(0, phrase.find('*'));
  for (auto at = message.find(opening); at != std::string_view::npos; at = message.find(opening, at + 1)) {
    std::string_view rest = message.substr(at);
    Words words;
    const auto take = [&](char wanted) {
      if (wanted != '*' && !rest.starts_with(wanted)) return false;
      rest.remove_prefix(wanted == '*' ? words.emplace_back(rest.substr(0, rest.find(' '))).size() : 1);
      return true;
    };
    if (std::ranges::all_of(phrase, take)) return words;
  }
  return std::nullopt;
}

/// Returns the backend in a name such as torch.floattensor, torch.cuda.halftensor or mpsfloattype.
std::string_view backend_of_type(std::string_view name) {
  if (name.starts_with("torch.")) {
    name.remove_prefix(name.find('.') + 1);
    return name.find('.') == std::string_view::npos ? "cpu" : name.substr(0, name.find('.'));
  }
  std::size_t dtype = std::string_view::npos;
  for (const char* start :
       {"complex", "bfloat", "float", "half", "double", "byte", "char", "short", "int", "long", "bool"})
    dtype = std::min(dtype, name.find(start));
  return name.ends_with("type)") ? name.substr(0, dtype) : "cpu";
}

bool demands_same_device(std::string_view message) {
  for (const char* verb : {"on", "at", "in", "have", "has", "be", "expected"}) {
    for (const char* rest :
         {"same device", "the same device", "same type of device", "the same type of device"}) {
      const std::string phrase = text("{} {}", verb, rest);
      if (message.starts_with(phrase) || find_phrase(message, ' ' + phrase)) return true;
    }
  }
  return false;
}

constexpr std::array kMismatchPhrases{
    "not on the expected device",    "expected device * but got",
    "to be on device * but got",     "to be on device * but found",
    "to have device * but got",      "to have device * but found",
    "but expected it to be on",      "but expected them to be on",
    "to have * devicetype, but got", "object of device type * but got device type",
    "assign a gradient with device", "assign a gradient located on device",
    "two different devices",         "placeholder storage has not been allocated",
};

}  // namespace

bool is_device_mismatch(std::string_view message) {
  std::string lower = lowercase(message);
  std::ranges::replace(lower, '\n', ' ');
  // A convolution uses this one message for a wrong device and for a wrong dtype.
  if (const auto types = find_phrase(lower, "input type (* and * type (* should be the same"))
    return backend_of_type(types->front()) != backend_of_type(types->back());
  return demands_same_device(lower) || std::ranges::any_of(kMismatchPhrases, [&](const char* phrase) {
           return find_phrase(lower, phrase).has_value();
         });
}

}  // namespace ferry::detail
