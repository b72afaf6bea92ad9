#include "ops/device_fixes.h"

#include <algorithm>
#include <filesystem>
#include <map>
#include <set>

#include "base/devices.h"
#include "base/text.h"
#include "formats/formats.h"
#include "formats/nested/archive_output.h"
#include "ops/device_strings.h"
#include "os/os.h"

namespace ferry::detail {
namespace {

namespace fs = std::filesystem;

std::string file_argument(const fs::path& path) {
  return shell_quoted(path.string().starts_with('-') ? "./" + path.string() : path.string());
}

/// Returns a name such as "model-cpu.ckpt" beside the input, or in the current folder if that cannot be
/// written to.
fs::path unused_name(const Document& document, fs::path input, std::string_view label) {
  std::error_code ignored;
  if (!input.has_filename()) input = input.parent_path();
  const bool is_one_file =
      (!document.origin.archive || (names_its_archive(document, input) && fits_its_archive(document))) &&
      !document.is_sharded() && document.origin.folder.empty();
  const std::string gz = input.extension() == ".gz" && is_one_file ? ".gz" : "";
  const bool beside = fs::is_regular_file(input, ignored) && os::can_create_in(input.parent_path());
  if (input.extension() == ".gz") input.replace_extension();
  const bool keeps_format = is_one_file && format_for_name(input) == OutputFormat::torch;
  const std::string stem = (beside ? input.parent_path() / input.stem() : input.stem()).string();
  for (int attempt = 1;; ++attempt) {
    fs::path name = text("{}-{}{}{}", stem, label, attempt == 1 ? "" : text("-{}", attempt),
                         keeps_format ? input.extension().string() + gz : ".pt");
    if (!fs::exists(fs::symlink_status(name, ignored))) return name;
  }
}

std::string assignment_option(std::string_view option, std::string_view left, const Device& right) {
  return text(" {}{}{}", option, left.starts_with('-') ? "=" : " ",
              shell_quoted(text("{}={}", left, right.str())));
}

/// Returns the options of `ferry edit` for the kinds of edit that a fix has.
std::string edit_options(const Edits& edits) {
  std::string words;
  if (!edits.map.is_identity() && edits.map.pairs().empty()) words += " --to " + edits.map(Device()).str();
  for (const auto& [from, to] : edits.map.pairs()) words += assignment_option("--map", from.str(), to);
  for (const auto& [selector, to] : edits.place) words += assignment_option("--place", selector, to);
  if (edits.map_strings) words += " --map-strings";
  return edits.compact ? words + " --compact" : words;
}

Edits as_edits(const StrayMoves& moves) { return {.place = moves.place, .map = moves.map}; }

/// Returns the accelerators that a host needs once the strays are with their weights. The one that holds the
/// most bytes comes first.
std::vector<Device> needed_accelerators(const DeviceReport& report, const StrayMoves& stray_moves,
                                        const std::set<Device>& in_strings) {
  std::map<Device, std::size_t> strays_on;
  for (const DeviceReport::Stray& stray : report.strays) ++strays_on[stray.device];
  std::vector<Device> needed;
  std::set<Device> seen;
  const auto need = [&](const Device& device) {
    if (device.is_accelerator() && seen.insert(device).second) needed.push_back(device);
  };
  for (const DeviceReport::Usage& usage : report.devices) {
    if (stray_moves.empty() || usage.tensors > strays_on[usage.device]) need(usage.device);
  }
  for (const DeviceReport::Mention& value : report.device_values) need(value.device);
  for (const Device& device : in_strings) {
    if (device.index()) need(device);
  }
  return needed;
}

/// Extends the strays' moves so that everything on an accelerator goes to index 0 of the main accelerator's
/// type. The result is empty if it is all there already.
StrayMoves onto_one_gpu(const StrayMoves& stray_moves, const std::vector<Device>& needed) {
  const Device first = Device::from_tag(text("{}:0", needed.front().type()));
  const auto is_first = [&first](const Device& device) { return matches(device, first); };
  if (std::ranges::all_of(needed, is_first)) return {};
  std::map<std::string_view, std::vector<Device>> elsewhere;
  for (const Device& device : needed) {
    if (device != first) elsewhere[device.type()].push_back(device);
  }
  StrayMoves moves = stray_moves;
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

std::vector<DeviceReport::Fix> suggest_fixes(const Document& document, const DeviceReport& report,
                                             const StrayMoves& stray_moves,
                                             const std::optional<fs::path>& file) {
  std::vector<DeviceReport::Fix> fixes;
  const auto offer = [&](std::string purpose, Edits edits, std::string_view label) {
    edits.compact = !report.small_views.empty();
    std::string command =
        text("ferry edit {}{}{} -o {}", file ? file_argument(*file) : "FILE", edit_options(edits),
             document.format == Format::pickle && !document.origin.archive ? " --format pickle" : "",
             file ? file_argument(unused_name(document, *file, label)) : "OUT");
    fixes.push_back({std::move(purpose), std::move(edits), std::move(command)});
  };
  const bool strays_can_move = report.strays.empty() || !stray_moves.empty();
  if (!stray_moves.empty()) {
    offer("To put the strays with their weights", as_edits(stray_moves), "fixed");
  } else if (report.strays.empty() && !report.small_views.empty()) {
    offer("To save the space", {}, "compact");
  }
  std::set<Device> in_strings;
  if (std::ranges::any_of(report.device_strings, &Device::is_accelerator, &DeviceReport::Mention::device))
    in_strings = devices_of_changeable_strings(document);
  std::erase_if(in_strings, [](const Device& device) { return !device.is_accelerator(); });
  const auto with_strings = [&](Edits edits) {
    edits.map_strings = std::ranges::any_of(
        in_strings, [&](const Device& named) { return !matches(named, edits.map(named)); });
    return edits;
  };
  const std::vector<Device> needed = needed_accelerators(report, stray_moves, in_strings);
  if (needed.empty() && in_strings.empty() && strays_can_move) return fixes;
  if (strays_can_move && !needed.empty()) {
    const StrayMoves moves = onto_one_gpu(stray_moves, needed);
    if (!moves.empty()) offer("For a host with one GPU", with_strings(as_edits(moves)), "gpu");
  }
  offer(strays_can_move ? "For a host with no GPU" : "To put everything on one device",
        with_strings({.map = Device()}), "cpu");
  return fixes;
}

}  // namespace ferry::detail
