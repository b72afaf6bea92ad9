#include "ops/device_report.h"

#include <algorithm>
#include <functional>
#include <map>
#include <optional>
#include <set>

#include "base/devices.h"
#include "formats/formats.h"
#include "graph/rank_parts.h"
#include "graph/values.h"
#include "inventory/inventory.h"
#include "inventory/other_data.h"
#include "io/sources/url_source.h"
#include "ops/compact.h"
#include "ops/device_fixes.h"
#include "ops/program_edits.h"

namespace ferry::detail {
namespace {

/// A small view is reported only if it wastes at least this many bytes.
constexpr std::uint64_t kMinWastedBytes = 1024;

/// Returns, for each entry, the top-level container that holds it, or the root.
std::vector<EntryId> sections_of(const Outline& outline) {
  std::vector<EntryId> section(outline.size());
  for (EntryId id = 1; id < outline.size(); ++id) {
    const EntryId parent = outline[id].parent;
    section[id] = parent == 0 && !outline.is_tensor(id) ? id : section[parent];
  }
  return section;
}

/// `group` is the report, the usage of a device or a section.
void count_row(auto& group, const TensorRow& row, bool is_new_storage) {
  ++group.tensors;
  if (is_new_storage) group.nbytes += row.storage_nbytes;
}

template <typename Group>
void sort_largest_first(std::vector<Group>& groups) {
  std::ranges::stable_sort(groups, std::greater<>(), &Group::nbytes);
}

void tally_devices(const Outline& outline, const Listing& listing, DeviceReport& report) {
  const std::vector<EntryId> section_of = sections_of(outline);
  std::map<Device, std::pair<DeviceReport::Usage, std::map<EntryId, DeviceReport::Section>>> tallies;
  std::set<std::pair<StorageId, EntryId>> seen;
  std::vector<bool> seen_anywhere(outline.document().storages.size());
  for (std::size_t i = 0; i < listing.rows.size(); ++i) {
    const TensorRow& row = listing.rows[i];
    const EntryId section = section_of[listing.entries[i]];
    const bool is_new = row.storage && !seen_anywhere[*row.storage];
    if (is_new) seen_anywhere[*row.storage] = true;
    auto& [usage, sections] = tallies[row.device];
    count_row(report, row, is_new);
    count_row(usage, row, is_new);
    count_row(sections[section], row, row.storage && seen.emplace(*row.storage, section).second);
  }
  for (auto& [device, found] : tallies) {
    DeviceReport::Usage& usage = report.devices.emplace_back(std::move(found.first));
    usage.device = device;
    for (const auto& [entry, section] : found.second)
      usage.sections.push_back({outline.path(entry), section.tensors, section.nbytes});
    sort_largest_first(usage.sections);
  }
  sort_largest_first(report.devices);
}

void find_mentions(const Outline& outline, DeviceReport& report) {
  const Graph& graph = outline.document().graph;
  const std::vector<Device> present = devices_in(outline.document());
  for (EntryId id = 0; id < outline.size(); ++id) {
    const Entry& entry = outline[id];
    if (const std::optional<Device> value = as_device(graph, entry.node)) {
      report.device_values.push_back({outline.path(id), *value});
      id = std::max(id, entry.end - 1);  // Its arguments are not the user's strings.
    } else if (const std::optional<Device> named = device_named_by(graph, entry.node, present)) {
      report.device_strings.push_back({outline.path(id), *named});
    }
  }
  for (const DeviceBinding& binding : bindings_in(outline.document())) {
    if (binding.type.is_accelerator()) report.device_values.push_back({binding.path, binding.type});
  }
  const auto on_accelerator = [](const DeviceReport::Mention& m) { return m.device.is_accelerator(); };
  std::stable_partition(report.device_values.begin(), report.device_values.end(), on_accelerator);
  std::stable_partition(report.device_strings.begin(), report.device_strings.end(), on_accelerator);
}

std::vector<DeviceReport::SmallView> find_small_views(const Document& document, const Listing& listing) {
  std::map<StorageId, std::uint64_t> unreported = compacted_sizes(document);
  std::vector<DeviceReport::SmallView> small_views;
  for (const TensorRow& row : listing.rows) {
    const auto found = row.storage ? unreported.find(*row.storage) : unreported.end();
    if (found == unreported.end()) continue;
    const std::uint64_t size = document.storages[found->first].blob.size();
    const std::uint64_t needed = found->second;
    if (needed <= size / 2 && size - needed >= kMinWastedBytes)
      small_views.push_back({row.path, needed, size});
    unreported.erase(found);
  }
  std::ranges::stable_sort(small_views, std::greater<>(), [](const DeviceReport::SmallView& view) {
    return view.storage_nbytes - view.nbytes;
  });
  return small_views;
}

/// Each file of a folder has its own strays, and is fixed by a command of its own.
// NOLINTNEXTLINE(misc-no-recursion): a member has no members.
void add_advice_per_member(const Document& folder, DeviceReport& report) {
  if (report.small_views.empty() && std::ranges::none_of(devices_in(folder), &Device::is_accelerator)) return;
  const UrlScope urls(url_system_of(folder.inputs));
  for (const std::filesystem::path& path : folder.origin.members) {
    DeviceReport member = report_devices(open_document(path), path);
    for (DeviceReport::Stray& stray : member.strays)
      report.strays.push_back({text("{} of {}", stray.path, member.name), stray.device, stray.belongs_on});
    for (DeviceReport::Fix& fix : member.fixes)
      report.fixes.push_back(
          {text("{} ({})", fix.purpose, member.name), std::move(fix.edits), std::move(fix.command)});
    if (report.obstacle.empty()) report.obstacle = std::move(member.obstacle);
  }
}

/// Keeps only the fixes that every program survives, and says what rules out the others.
void remove_breaking_fixes(const Document& document, DeviceReport& report) {
  for (const Document* file : programs_in(document)) {
    std::erase_if(report.fixes, [&](const DeviceReport::Fix& fix) {
      std::optional<Error> error = file->program->broken;
      for (const DeviceReport::Usage& usage : report.devices) {
        if (!error) error = binding_broken_by(*file, usage.device, fix.edits.map(usage.device));
      }
      for (const DeviceReport::Mention& value : report.device_values) {
        if (!error) error = binding_broken_by(*file, value.device, fix.edits.map(value.device));
      }
      if (error) report.obstacle = error->what();
      return error.has_value();
    });
  }
}

void suggest_program_fixes(const Outline& outline, const Listing& listing,
                           const std::optional<std::filesystem::path>& file, DeviceReport& report) {
  const Document& document = outline.document();
  DeviceReport movable = report;
  movable.small_views.clear();
  // An exported graph asserts the device of each tensor, so no tensor can move alone.
  if (document.format == Format::pt2) movable.strays.clear();
  report.fixes = suggest_fixes(
      document, movable, movable.strays.empty() ? StrayMoves() : plan_stray_moves(outline, listing), file);
}

}  // namespace

// NOLINTNEXTLINE(misc-no-recursion): a member has no members.
DeviceReport report_devices(const Document& document, const std::optional<std::filesystem::path>& file) {
  const Outline outline(document, focus_on_device_names(document));
  const Listing listing = list_tensors(outline);
  DeviceReport report;
  report.name = document.name;
  report.format = to_string(document.format);
  report.unexamined = unexamined_parts(document);
  report.partial = partial_tensors(document);
  OtherDataSurvey other = survey_other_data(document);
  report.other_nbytes = other.nbytes;
  report.other_data = std::move(other.holders);
  tally_devices(outline, listing, report);
  for (const TensorRow& row : listing.rows) {
    if (row.belongs_on) report.strays.push_back({row.path, row.device, *row.belongs_on});
  }
  find_mentions(outline, report);
  report.small_views = find_small_views(document, listing);
  if (document.program) {
    suggest_program_fixes(outline, listing, file, report);
    remove_breaking_fixes(document, report);
    return report;
  }
  if (!document.origin.members.empty()) {
    add_advice_per_member(document, report);
    return report;
  }
  report.fixes = suggest_fixes(
      document, report, report.strays.empty() ? StrayMoves() : plan_stray_moves(outline, listing), file);
  try {
    if (!report.fixes.empty())
      static_cast<void>(plan_output(
          document, document.format == Format::safetensors ? OutputFormat::torch : own_format(document)));
  } catch (const Error& error) {
    report.fixes.clear();
    report.obstacle = error.what();
  }
  remove_breaking_fixes(document, report);
  return report;
}

std::optional<Device> device_named_by(const Graph& graph, NodeId node, std::span<const Device> present) {
  if (graph.is(node, Kind::global) && graph.global_module(node) == "torch.cuda" &&
      graph.global_name(node).ends_with("Tensor"))
    return Device::from_tag("cuda");
  if (!graph.is(node, Kind::string)) return std::nullopt;
  const std::string_view content = graph.bytes(node);
  if (content.starts_with("torch.cuda.") && content.ends_with("Tensor")) return Device::from_tag("cuda");
  // Without an index, these two words usually mean something other than a device.
  if (content == "meta" || content == "sim") return std::nullopt;
  if (std::optional<Device> known = known_device(content)) return known;
  const auto found = std::ranges::lower_bound(present, Device::from_tag(content.substr(0, 64)));
  return found != present.end() && found->str() == content ? std::optional(*found) : std::nullopt;
}

Focus focus_on_device_names(const Document& document, std::vector<Device> others) {
  for (Device& device : devices_in(document)) others.push_back(std::move(device));
  std::ranges::sort(others);
  return {.wants = [&graph = document.graph, known = std::move(others)](NodeId node) {
    const NodeId dict = graph.mapping(node);
    if (dict == kNoNode) return device_named_by(graph, node, known).has_value();
    return std::ranges::any_of(graph.items(dict),
                               [&](NodeId item) { return as_device(graph, item).has_value(); });
  }};
}

std::vector<Device> devices_in(const Document& document) {
  const Graph& graph = document.graph;
  std::set<Device> found;
  const Device* last = nullptr;  // Most storages are on the same device as the one before.
  for (const NodeId node : reachable_nodes(document)) {
    if (const StorageId id = own_storage(graph, node); id != kNoStorage) {
      const Device& device = document.storages[id].device;
      if (last == nullptr || *last != device) last = &*found.insert(device).first;
    } else if (graph.is(node, Kind::tensor) && graph.tensor(node).kind == TensorKind::wrapper) {
      found.insert(device_of(document, node));
    } else if (const std::optional<Device> value = as_device(graph, node)) {
      found.insert(*value);
    }
  }
  for (const DeviceBinding& binding : bindings_in(document)) found.insert(binding.type);
  return {found.begin(), found.end()};
}

}  // namespace ferry::detail
