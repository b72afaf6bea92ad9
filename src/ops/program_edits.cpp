#include "ops/program_edits.h"

#include <algorithm>
#include <set>

#include "base/text.h"
#include "graph/outline.h"
#include "graph/values.h"

namespace ferry::detail {
namespace {

/// Returns the first edit that changed more than devices, as the subject of a sentence.
std::string_view structural_edit(const Edits& edits, const EditReport& report) {
  if (!report.removed.empty()) return "Leaving values out";
  if (report.cast_tensors > 0) return "A cast";
  if (report.untied_tensors > 0) return "Untying tensors";
  if (report.compacted_storages > 0) return "Compacting storages";
  if (report.renamed_keys > 0) return "Renaming keys";
  return edits.root ? "Changing the root" : "";
}

std::optional<Error> structure_broken_by(const Document& document, const Edits& edits,
                                         const EditReport& report) {
  const std::string_view edit = structural_edit(edits, report);
  if (edit.empty()) return std::nullopt;
  return Error(ErrorKind::unsupported,
               text("{} is {}. {} would break it, because its code relies on its tensors as they are.",
                    document.name, program_noun(document), edit),
               "Only its devices can be edited. To edit its weights without the code, add --state-dict "
               "(state_dict in the API).");
}

std::optional<Error> find_broken_binding(const Document& document, const Edits& edits,
                                         const EditReport& report) {
  std::set<std::pair<Device, Device>> moves;
  for (const EditReport::Move& move : report.moves) moves.emplace(move.from, move.to);
  for (const EditReport::DeviceValue& value : report.device_values) moves.emplace(value.from, value.to);
  for (const DeviceBinding& binding : document.program->bindings) {
    if (!edits.map.is_function()) moves.emplace(binding.type, edits.map(binding.type));
  }
  for (const auto& [from, to] : moves) {
    if (std::optional<Error> error = binding_broken_by(document, from, to)) return error;
  }
  return std::nullopt;
}

/// A program that used an accelerator names the CPU only where it means the host.
void warn_of_moved_host_values(const Document& document, EditReport& report) {
  const auto was_on_accelerator = [](const auto& move) { return move.from.is_accelerator(); };
  if (std::ranges::none_of(report.moves, was_on_accelerator) &&
      std::ranges::none_of(report.device_values, was_on_accelerator))
    return;
  std::vector<std::string> paths;
  for (const EditReport::DeviceValue& value : report.device_values) {
    if (value.from.is_cpu()) paths.push_back(value.path);
  }
  if (paths.empty()) return;
  report.warnings.push_back(
      text("{} names the CPU beside an accelerator, probably on purpose, and that has moved too: {}. "
           "To move only the accelerator, name it as the FROM of a map.",
           document.name, listed(paths, 3)));
}

/// Warns of accelerators that the program still names, although its tensors have moved and none is there.
void warn_of_devices_left(const Document& document, EditReport& report) {
  if (report.moves.empty()) return;
  std::set<Device> used;
  for (const StorageId id : used_storages(document)) {
    used.insert({document.storages[id].device, Device::from_tag(document.storages[id].device.type())});
  }
  const Outline outline(document);
  std::vector<std::string> left;
  for (EntryId id = 0; id < outline.size(); ++id) {
    const Device device = as_device(document.graph, outline[id].node).value_or(Device());
    if (device.is_accelerator() && document.graph.object(outline[id].node).in_program &&
        !used.contains(device))
      left.push_back(left.size() < 3 ? text("{} at {}", escaped(device.str()), outline.path(id)) : "");
  }
  if (left.empty()) return;
  report.warnings.push_back(
      text("{} still names a device that none of its tensors is on: {}. If it should move with them, map "
           "that device too.",
           document.name, listed(left, 3)));
}

/// An exported graph asserts the device of each tensor, so no tensor can move alone.
void warn_of_split_graph(const Document& document, EditReport& report) {
  std::set<Device> left;
  for (const EditReport::Move& move : report.moves) left.insert(move.from);
  for (const ProgramRecord& record : document.program->records) {
    if (record.content != ProgramRecord::Content::graph) continue;
    for (const Patch& patch : record.patches) {
      if (!left.contains(patch.saved) || current_device(document, patch) != patch.saved) continue;
      return report.warnings.push_back(text(
          "Tensors of {} have left {}, but its graph still expects them there, so it will probably fail. "
          "To move the graph with them, map that device instead of placing tensors.",
          document.name, escaped(patch.saved.str())));
    }
  }
}

}  // namespace

std::optional<Error> binding_broken_by(const Document& document, const Device& from, const Device& to) {
  for (const DeviceBinding& binding : document.program->bindings) {
    if (from.type() != binding.type.str() || to.type() == from.type()) continue;
    return Error(
        ErrorKind::unsupported,
        text("{} cannot move from {} to {}: at {} it has {} for {}.", document.name, escaped(from.type()),
             escaped(to.type()), binding.path, binding.what, binding.type.str()),
        text("Make the program again for {}, from the original model.", escaped(to.type())));
  }
  return std::nullopt;
}

void judge_program_edits(Document& document, const Edits& edits, EditReport& report) {
  for (const Document* file : programs_in(document)) {
    std::optional<Error>& broken = file->program->broken;
    // An edit may lie outside a program within the file, so there the writer compares the structure.
    if (!broken && file == &document) broken = structure_broken_by(document, edits, report);
    if (!broken) broken = find_broken_binding(*file, edits, report);
  }
  if (programs_in(document).empty() || (document.program && document.program->broken)) return;
  if (document.program) warn_of_moved_host_values(document, report);
  if (document.program && !edits.place.empty()) warn_of_split_graph(document, report);
  warn_of_devices_left(document, report);
}

}  // namespace ferry::detail
