#include "fixes.h"

#include <algorithm>
#include <filesystem>
#include <map>
#include <set>

#include "base/devices.h"
#include "base/text.h"
#include "formats/formats.h"
#include "os/os.h"
#include "terminal.h"

namespace ferry::cli {
namespace {

namespace fs = std::filesystem;
using detail::DeviceReport;
using detail::StrayMoves;
using detail::text;

std::string file_word(const fs::path& path) {
  return shell_quoted(path.string().starts_with('-') ? "./" + path.string() : path.string());
}

/// "model-cpu.ckpt" beside the input, or in the current folder if that cannot be written to.
fs::path unused_name(const fs::path& input, std::string_view label) {
  std::error_code ignored;
  const bool beside = fs::is_regular_file(input, ignored) && detail::os::can_create_in(input.parent_path());
  const bool keeps_format = detail::format_for_name(input) == OutputFormat::torch;
  const std::string stem = (beside ? input.parent_path() / input.stem() : input.stem()).string();
  for (int attempt = 1;; ++attempt) {
    fs::path name = text("{}-{}{}{}", stem, label, attempt == 1 ? "" : text("-{}", attempt),
                         keeps_format ? input.extension().string() : ".pt");
    if (!fs::exists(fs::symlink_status(name, ignored))) return name;
  }
}

std::string assignment_words(std::string_view option, std::string_view left, const Device& right) {
  return text(" {}{}{}", option, left.starts_with('-') ? "=" : " ",
              shell_quoted(text("{}={}", left, right.str())));
}

std::string move_words(const StrayMoves& moves) {
  std::string words;
  for (const auto& [from, to] : moves.map) words += assignment_words("--map", from.str(), to);
  for (const auto& [selector, to] : moves.place) words += assignment_words("--place", selector, to);
  return words;
}

/// The accelerators that a host needs once the strays are with their weights, with the fullest first.
std::vector<Device> needed_accelerators(const DeviceReport& report) {
  std::map<Device, std::size_t> strays_on;
  for (const DeviceReport::Stray& stray : report.strays) ++strays_on[stray.device];
  std::vector<Device> needed;
  std::set<Device> seen;
  const auto need = [&](const Device& device) {
    if (device.is_accelerator() && seen.insert(device).second) needed.push_back(device);
  };
  for (const DeviceReport::Usage& usage : report.devices) {
    if (report.moves.empty() || usage.tally.tensors > strays_on[usage.device]) need(usage.device);
  }
  for (const DeviceReport::Mention& value : report.device_values) need(value.device);
  return needed;
}

/// The moves of the strays, with every accelerator folded onto the first device of the main one's type.
/// Empty if they are all there already.
StrayMoves onto_one_gpu(const DeviceReport& report, const std::vector<Device>& needed) {
  const Device first = Device::from_tag(text("{}:0", needed.front().type()));
  const auto is_first = [&first](const Device& device) { return detail::matches(device, first); };
  if (std::ranges::all_of(needed, is_first)) return {};
  std::map<std::string_view, std::vector<Device>> elsewhere;
  for (const Device& device : needed) {
    if (device != first) elsewhere[device.type()].push_back(device);
  }
  StrayMoves moves = report.moves;
  for (auto& pair : moves.map) pair.second = pair.second.is_accelerator() ? first : pair.second;
  for (auto& rule : moves.place) rule.second = rule.second.is_accelerator() ? first : rule.second;
  for (const auto& [type, devices] : elsewhere) {
    const Device from = devices.size() == 1 ? devices.front() : Device::from_tag(type);
    const auto is_taken = [&from](const auto& pair) { return pair.first == from; };
    if (std::ranges::none_of(moves.map, is_taken)) moves.map.emplace_back(from, first);
  }
  std::erase_if(moves.map, [](const auto& pair) { return pair.first == pair.second; });
  return moves;
}

}  // namespace

std::vector<Fix> suggest_fixes(const std::string& file, const DeviceReport& report) {
  std::vector<Fix> fixes;
  const auto offer = [&](std::string purpose, std::string_view words, std::string_view label) {
    fixes.push_back({std::move(purpose), text("ferry edit {}{}{} -o {}", file_word(file), words,
                                              report.small_views.empty() ? "" : " --compact",
                                              file_word(unused_name(file, label)))});
  };
  const bool strays_can_move = report.strays.empty() || !report.moves.empty();
  if (!report.moves.empty()) {
    offer("To put the strays with their weights", move_words(report.moves), "fixed");
  } else if (report.strays.empty() && !report.small_views.empty()) {
    offer("To save the space", "", "compact");
  }
  const std::vector<Device> needed = needed_accelerators(report);
  if (needed.empty() && strays_can_move) return fixes;
  if (strays_can_move) {
    const StrayMoves moves = onto_one_gpu(report, needed);
    if (!moves.empty()) offer("For a host with one GPU", move_words(moves), "gpu");
  }
  offer(strays_can_move ? "For a host with no GPU" : "To put everything on one device", " --to cpu", "cpu");
  return fixes;
}

}  // namespace ferry::cli
