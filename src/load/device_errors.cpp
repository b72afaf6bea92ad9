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

struct Wording {
  DeviceProblem problem;
  std::string_view phrase;
};

constexpr auto kWordings = std::to_array<Wording>({
    {DeviceProblem::generator, "device type for generator but found"},
    {DeviceProblem::generator, "generator device but found"},
    {DeviceProblem::needs_host, "should be a 1d cpu int64 tensor, but got 1d"},
    {DeviceProblem::needs_host, "to be on cpu, but it's on"},
    {DeviceProblem::needs_host, "batch_sizes should always be on cpu"},
    {DeviceProblem::needs_host, "batch_sizes tensor should be on cpu"},
    {DeviceProblem::needs_host, "only dense cpu tensors can be pinned"},
    {DeviceProblem::no_values, "can't convert meta device type tensor to numpy"},
    {DeviceProblem::needs_host, "device type tensor to numpy"},
    {DeviceProblem::rng_state, "rng state must be a torch.bytetensor"},
    {DeviceProblem::needs_device, "no backend type associated with device type cpu"},
    {DeviceProblem::needs_host, "no backend type associated with device type"},
    {DeviceProblem::needs_device, "tensors must be cuda and dense"},
    {DeviceProblem::needs_device, "cannot be accessed from triton (cpu tensor?)"},
    {DeviceProblem::needs_device, "backend, but got tensor with cpu backend"},
    {DeviceProblem::needs_device, "must be a cuda tensor"},
    {DeviceProblem::needs_host, "to have cpu backend, but got tensor with"},
    {DeviceProblem::no_values, "cannot copy out of meta tensor"},
    {DeviceProblem::no_values, "cannot be called on meta tensors"},
    {DeviceProblem::replicas, "module must have its parameters and buffers on device"},
    {DeviceProblem::storage, "attempted to set the storage of a tensor on device"},
    {DeviceProblem::mismatch, "not on the expected device"},
    {DeviceProblem::mismatch, "expected device * but got"},
    {DeviceProblem::mismatch, "to be on device * but got"},
    {DeviceProblem::mismatch, "to be on device * but found"},
    {DeviceProblem::mismatch, "to have device * but got"},
    {DeviceProblem::mismatch, "to have device * but found"},
    {DeviceProblem::mismatch, "but expected it to be on"},
    {DeviceProblem::mismatch, "but expected them to be on"},
    {DeviceProblem::mismatch, "to have * devicetype, but got"},
    {DeviceProblem::mismatch, "object of device type * but got device type"},
    {DeviceProblem::mismatch, "assign a gradient with device"},
    {DeviceProblem::mismatch, "assign a gradient located on device"},
    {DeviceProblem::mismatch, "capturable=true, params and state_steps must be"},
    {DeviceProblem::mismatch, "two different devices"},
    {DeviceProblem::mismatch, "encountered different devices"},
    {DeviceProblem::mismatch, "placeholder storage has not been allocated"},
});

}  // namespace

DeviceProblem device_problem(std::string_view message) {
  std::string lower = lowercase(message);
  std::ranges::replace(lower, '\n', ' ');
  // These messages serve for a wrong device and for a wrong dtype alike.
  if (const auto types = find_phrase(lower, "input type (* and * type (* should be the same")) {
    const bool differ = backend_of_type(types->front()) != backend_of_type(types->back());
    return differ ? DeviceProblem::mismatch : DeviceProblem::none;
  }
  if (find_phrase(lower, "cpu int64 tensor, but got 1d cpu")) return DeviceProblem::none;
  for (const auto& [problem, phrase] : kWordings) {
    if (find_phrase(lower, phrase)) return problem;
  }
  return demands_same_device(lower) ? DeviceProblem::mismatch : DeviceProblem::none;
}

}  // namespace ferry::detail
