#include "ops/move_review.h"

#include <algorithm>

#include "base/text.h"
#include "graph/outline.h"
#include "graph/values.h"
#include "inventory/bookkeeping.h"
#include "ops/device_strings.h"

namespace ferry::detail {
namespace {

/// A warning names this many paths, and only counts the rest.
constexpr std::size_t kNamedPaths = 5;

void warn_of_names_left(const DeviceNames& names, NodeId first_new, EditReport& report) {
  const Outline& outline = names.outline();
  const Graph& graph = outline.document().graph;
  std::vector<std::string> strings;
  std::vector<std::string> labels;
  const auto note = [&](std::vector<std::string>& paths, EntryId id, const std::optional<Device>& named) {
    if (!named || !names.is_outdated(*named)) return;
    paths.push_back(paths.size() < kNamedPaths ? text("{} ({})", outline.path(id), escaped(named->str()))
                                               : "");
  };
  for (EntryId id = 0; id < outline.size(); ++id) {
    const Entry& entry = outline[id];
    if (entry.node < first_new) note(strings, id, names.named_at(id));
    const std::optional<Device> value = as_device(graph, entry.node);
    if (value && entry.node < first_new && !graph.object(entry.node).in_program &&
        (value->is_cpu() || entry.slot == Entry::Slot::member))
      note(labels, id, value);
    if (entry.slot == Entry::Slot::value)
      note(labels, id, as_device(graph, graph.items(entry.container)[entry.position - 1]));
    if (value) id = std::max(id, entry.end - 1);
  }
  if (!strings.empty()) {
    const auto could_follow = static_cast<std::size_t>(std::ranges::count_if(
        names.changeable(), [&](EntryId id) { return outline[id].node < first_new && names.new_text(id); }));
    const std::string_view them = strings.size() == 1 ? "it" : "them";
    const std::string remedy =
        could_follow == 0
            ? text("Check the code that reads {}.", them)
            : text("To let {} follow the move, add --map-strings (map_strings in the API).",
                   could_follow == strings.size() ? std::string(them) : text("{} of them", could_follow));
    report.warnings.push_back(text("{} still names the old device in {}: {}. {}", outline.document().name,
                                   counted(strings.size(), "device string"), listed(strings, kNamedPaths),
                                   remedy));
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

MoveReview::MoveReview(const Document& document) : first_new_(static_cast<NodeId>(document.graph.size())) {
  for (const Storage& storage : document.storages) was_on_cpu_.push_back(storage.device.is_cpu());
}

void MoveReview::finish(Document& document, const Edits& edits, EditReport& report) const {
  if (edits.map.is_identity() && edits.place.empty()) return;
  const DeviceNames names(document, edits, report);
  warn_of_names_left(names, first_new_, report);
  if (std::ranges::none_of(report.moves, &Device::is_accelerator, &EditReport::Move::to)) return;
  document.sent_to_accelerator = true;
  warn_of_rng_state(names.outline(), was_on_cpu_, report);
}

}  // namespace ferry::detail
