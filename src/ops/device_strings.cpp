#include "ops/device_strings.h"

#include <algorithm>
#include <map>

#include "base/devices.h"
#include "base/text.h"
#include "graph/values.h"
#include "ops/describe_value.h"
#include "ops/device_report.h"
#include "ops/replace_value.h"

namespace ferry::detail {
namespace {

constexpr std::string_view kCudaTypes = "torch.cuda.";

std::set<Device> storage_devices(const Document& document) {
  std::set<Device> devices;
  for (const StorageId id : used_storages(document)) devices.insert(document.storages[id].device);
  return devices;
}

std::vector<Device> with_former_devices(std::set<Device> devices, const EditReport& report) {
  for (const EditReport::Move& move : report.moves) devices.insert(move.from);
  return {devices.begin(), devices.end()};
}

/// Returns true for the arguments of a call other than a named tuple's, such as the parts of a file's path.
bool is_call_argument(const Outline& outline, EntryId id) {
  const Entry& entry = outline[id];
  if (id == 0 || entry.slot != Entry::Slot::field || entry.segment.text != "args") return false;
  const Graph& graph = outline.document().graph;
  const NodeId owner = outline[entry.parent].node;
  return graph.object(owner).call == Object::Call::reduce &&
         !graph.is_call(owner, "collections", "OrderedDict");
}

}  // namespace

DeviceNames::DeviceNames(const Document& document, const Edits& edits, const EditReport& report)
    : edits_(edits),
      report_(report),
      present_(storage_devices(document)),
      known_(with_former_devices(present_, report)),
      outline_(document, focus_on_device_names(document, known_)) {}

std::optional<Device> DeviceNames::named_at(EntryId id) const {
  return device_named_by(outline_.document().graph, outline_[id].node, known_);
}

std::set<Device> DeviceNames::destinations(const Device& named) const {
  const auto is_meant = [&](const Device& device) { return matches(named, device); };
  if (!edits_.map.is_function() && !is_meant(edits_.map(named))) return {edits_.map(named)};
  std::set<Device> found;
  if (std::ranges::any_of(present_, is_meant)) return found;
  for (const EditReport::Move& move : report_.moves) {
    if (is_meant(move.from)) found.insert(move.to);
  }
  return found;
}

std::vector<EntryId> DeviceNames::changeable() const {
  const Graph& graph = outline_.document().graph;
  // Among other text in a list, or under integer keys, "cuda" is a word of a vocabulary.
  std::map<NodeId, bool> holds_other_text;
  const auto is_word = [&](const Entry& entry) {
    if (entry.segment.type != Segment::Type::index || outline_[entry.parent].segment.text == "args" ||
        graph.bytes(entry.node).find_first_of(":.") != std::string_view::npos)
      return false;
    const auto [found, is_new] = holds_other_text.try_emplace(entry.container);
    if (is_new) {
      found->second = std::ranges::any_of(graph.items(entry.container), [&](NodeId item) {
        return graph.is(item, Kind::string) && !device_named_by(graph, item, known_);
      });
    }
    return found->second;
  };
  std::vector<EntryId> found;
  for (EntryId id = 0; id < outline_.size();) {
    const Entry& entry = outline_[id];
    const bool is_fixed = entry.slot == Entry::Slot::key || entry.slot == Entry::Slot::member ||
                          program_at(outline_, id) != nullptr || is_call_argument(outline_, id);
    if (!is_fixed && named_at(id) && !is_word(entry)) found.push_back(id);
    id = is_fixed ? entry.end : id + 1;
  }
  return found;
}

std::optional<std::string> DeviceNames::new_text(EntryId id) const {
  const Graph& graph = outline_.document().graph;
  const NodeId node = outline_[id].node;
  const Device named = named_at(id).value_or(Device());
  std::set<std::string> spellings;
  for (const Device& device : destinations(named)) {
    // A type without an index may be meant as one, as by autocast, so it does not gain an index.
    spellings.emplace(named.is_accelerator() && !named.index() ? device.type()
                                                               : std::string_view(device.str()));
  }
  if (spellings.size() != 1) return std::nullopt;
  const std::string old =
      graph.is(node, Kind::global) ? class_name(graph, node) : std::string(graph.bytes(node));
  if (!old.starts_with(kCudaTypes)) return *spellings.begin();
  // Only the CPU is sure to have the same tensor types.
  return spellings.contains("cpu") ? std::optional("torch." + old.substr(kCudaTypes.size())) : std::nullopt;
}

void map_device_strings(Document& document, const Edits& edits, NodeId first_new, Transaction& transaction,
                        EditReport& report) {
  Graph& graph = document.graph;
  const DeviceNames names(document, edits, report);
  const Outline& outline = names.outline();
  for (const EntryId id : names.changeable()) {
    const NodeId old = outline[id].node;
    const std::optional<std::string> spelled = old < first_new ? names.new_text(id) : std::nullopt;
    if (!spelled) continue;
    const NodeId value = graph.is(old, Kind::global) ? graph.add_global("torch", graph.global_name(old))
                                                     : graph.add_string(*spelled);
    replace_value(document, outline, id, value, transaction);
    report.device_strings.push_back(
        {outline.path(id), describe_value(document, old), describe_value(document, value)});
  }
}

std::set<Device> devices_of_changeable_strings(const Document& document) {
  const Edits none;
  const EditReport nothing;
  const DeviceNames names(document, none, nothing);
  std::set<Device> devices;
  for (const EntryId id : names.changeable()) devices.insert(names.named_at(id).value_or(Device()));
  return devices;
}

}  // namespace ferry::detail
