#include "ops/move_review.h"

#include <algorithm>

#include "base/devices.h"
#include "base/text.h"
#include "graph/outline.h"
#include "graph/values.h"
#include "inventory/bookkeeping.h"
#include "ops/device_report.h"

namespace ferry::detail {
namespace {

/// A warning names this many paths, and only counts the rest.
constexpr std::size_t kNamedPaths = 5;

/// Returns true if code that reads `named` would now ask for another device than the one that the tensors
/// have.
bool is_outdated(const Device& named, const Edits& edits, const EditReport& report,
                 std::span<const Device> present) {
  const auto is_meant = [&](const Device& device) { return matches(named, device); };
  if (!edits.map.is_function() && !is_meant(edits.map(named))) return true;
  return std::ranges::any_of(report.moves, is_meant, &EditReport::Move::from) &&
         std::ranges::none_of(present, is_meant);
}

void warn_of_names_left(const Outline& outline, const Edits& edits, EditReport& report) {
  const Graph& graph = outline.document().graph;
  std::vector<Device> present;
  for (const StorageId id : used_storages(outline.document())) {
    const Device& device = outline.document().storages[id].device;
    if (present.empty() || present.back() != device) present.push_back(device);
  }
  std::ranges::sort(present);
  present.erase(std::unique(present.begin(), present.end()), present.end());
  std::vector<Device> known = present;
  for (const EditReport::Move& move : report.moves) known.push_back(move.from);
  std::ranges::sort(known);

  std::vector<std::string> strings;
  std::vector<std::string> labels;
  const auto note = [&](std::vector<std::string>& paths, EntryId id, const std::optional<Device>& named) {
    if (!named || !is_outdated(*named, edits, report, present)) return;
    paths.push_back(paths.size() < kNamedPaths ? text("{} ({})", outline.path(id), escaped(named->str()))
                                               : "");
  };
  for (EntryId id = 0; id < outline.size(); ++id) {
    const Entry& entry = outline[id];
    note(strings, id, device_named_by(graph, entry.node, known));
    const std::optional<Device> value = as_device(graph, entry.node);
    if (value && !graph.object(entry.node).in_program &&
        (value->is_cpu() || entry.slot == Entry::Slot::member))
      note(labels, id, value);
    if (entry.slot == Entry::Slot::value)
      note(labels, id, as_device(graph, graph.items(entry.container)[entry.position - 1]));
    if (value) id = std::max(id, entry.end - 1);
  }
  if (!strings.empty()) {
    report.warnings.push_back(
        text("Text does not follow a move, so {} still names the old device in {}: {}. Check the code that "
             "reads {}.",
             outline.document().name, counted(strings.size(), "device string"), listed(strings, kNamedPaths),
             strings.size() == 1 ? "it" : "them"));
  }
  if (!labels.empty()) {
    report.warnings.push_back(
        text("A torch.device that is a key, is in a set or names the CPU does not follow a move: {}. Check "
             "the code that reads it.",
             listed(labels, kNamedPaths)));
  }
}

bool holds_rng_state(const Outline& outline, EntryId id) {
  const Tensor& tensor = outline.document().graph.tensor(outline[id].node);
  if (tensor.kind != TensorKind::dense || tensor.dtype != DType::uint8) return false;
  TensorFacts facts{
      .elements = element_count(tensor.shape), .dimensions = tensor.shape.size(), .is_uint8 = true};
  // The telling name may be that of a container, as in rng_states/cuda/0.
  for (; !is_rng_state(facts) && id != 0; id = outline[id].parent) facts.key = outline[id].segment.text;
  return is_rng_state(facts);
}

void warn_of_rng_state(const Outline& outline, const std::vector<bool>& was_on_cpu, EditReport& report) {
  const Document& document = outline.document();
  std::vector<std::string> paths;
  for (EntryId id = 0; id < outline.size(); ++id) {
    StorageId storage = document.graph.is(outline[id].node, Kind::tensor)
                            ? document.graph.tensor(outline[id].node).storage
                            : kNoStorage;
    if (storage == kNoStorage || !document.storages[storage].device.is_accelerator()) continue;
    while (storage != kNoStorage && storage >= was_on_cpu.size())
      storage = document.storages[storage].gathered_from;
    if (storage != kNoStorage && was_on_cpu[storage] && holds_rng_state(outline, id))
      paths.push_back(outline.path(id));
  }
  if (paths.empty()) return;
  report.warnings.push_back(
      text("The RNG state {} is now on an accelerator, but PyTorch restores RNG state only from the CPU. "
           "Keep each there, as with --place {}.",
           listed(paths, kNamedPaths), shell_quoted(paths.front() + "=cpu")));
}

}  // namespace

MoveReview::MoveReview(const Document& document) {
  for (const Storage& storage : document.storages) was_on_cpu_.push_back(storage.device.is_cpu());
}

void MoveReview::finish(Document& document, const Edits& edits, EditReport& report) const {
  if (edits.map.is_identity() && edits.place.empty()) return;
  std::vector<Device> former;
  former.reserve(report.moves.size());
  for (const EditReport::Move& move : report.moves) former.push_back(move.from);
  const Outline outline(document, focus_on_device_names(document, std::move(former)));
  warn_of_names_left(outline, edits, report);
  if (std::ranges::none_of(report.moves, &Device::is_accelerator, &EditReport::Move::to)) return;
  document.sent_to_accelerator = true;
  warn_of_rng_state(outline, was_on_cpu_, report);
}

}  // namespace ferry::detail
