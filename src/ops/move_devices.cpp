#include "ops/move_devices.h"

#include <algorithm>
#include <map>
#include <unordered_map>

#include "base/devices.h"
#include "base/fail.h"
#include "graph/program.h"
#include "graph/selection.h"
#include "graph/values.h"
#include "ops/device_strings.h"
#include "ops/replace_value.h"

namespace ferry::detail {
namespace {

constexpr std::size_t kNoRule = static_cast<std::size_t>(-1);

bool is_wrapper(const Graph& graph, NodeId node) {
  return graph.is(node, Kind::tensor) && graph.tensor(node).kind == TensorKind::wrapper;
}

bool is_program_device(const Graph& graph, NodeId node) {
  return graph.is(node, Kind::object) && graph.object(node).in_program;
}

/// A program has to agree with its weights, so there the CPU follows too.
bool follows_edits(const Document& document, NodeId value) {
  const std::optional<Device> device = as_device(document.graph, value);
  return device &&
         (device->is_accelerator() || (device->is_cpu() && is_program_device(document.graph, value)));
}

/// Returns the entries of the `torch.device` values that follow the edits. Dict keys and set members are
/// left out, because two of them that were mapped to one device would merge.
std::vector<EntryId> device_values(const Outline& outline) {
  std::vector<EntryId> found;
  for (EntryId id = 0; id < outline.size();) {
    const Entry& entry = outline[id];
    const bool label = entry.slot == Entry::Slot::key || entry.slot == Entry::Slot::member;
    const bool replaceable = !label && (id == 0 || entry.slot != Entry::Slot::field ||
                                        is_program_device(outline.document().graph, entry.node));
    if (replaceable && follows_edits(outline.document(), entry.node)) found.push_back(id);
    id = label ? entry.end : id + 1;
  }
  return found;
}

std::string rule_text(const std::pair<std::string, Device>& rule) {
  return text("'{}={}'", escaped(rule.first), escaped(rule.second.str()));
}

class Mover {
 public:
  Mover(Document& document, const Outline& outline, const Edits& edits, Transaction& transaction,
        EditReport& report)
      : document_(document),
        graph_(document.graph),
        outline_(outline),
        edits_(edits),
        transaction_(transaction),
        report_(report),
        used_(used_storages(document)),
        storage_rules_(document.storages.size(), kNoRule) {}

  void run(const Placements& placements, NodeId first_new) {
    warn_of_unused_pairs();
    note_rules(placements);
    std::vector<Device> targets = current_devices();
    for (const StorageId id : used_) {
      const Storage& storage = document_.storages[id];
      const std::size_t rule = storage_rules_[id];
      if (!storage.host_only)
        targets[id] = rule != kNoRule ? edits_.place[rule].second : edits_.map(storage.device);
    }
    count_moves(targets);
    move_storages(targets);
    move_values(first_new);
  }

  [[nodiscard]] std::vector<Device> current_devices() const {
    std::vector<Device> devices;
    devices.reserve(document_.storages.size());
    for (const Storage& storage : document_.storages) devices.push_back(storage.device);
    return devices;
  }

  /// Nothing can fail after this step, so changes to storages are not recorded in the transaction.
  void move_storages(const std::vector<Device>& targets) {
    move_wrappers(targets);
    for (const StorageId id : used_) {
      Storage& storage = document_.storages[id];
      storage.saved_as_host_copy = storage.saved_as_host_copy && targets[id].type() == storage.device.type();
      storage.placed = storage.placed || storage_rules_[id] != kNoRule;
      storage.device = targets[id];
    }
  }

 private:
  void warn_of_unused_pairs() {
    if (edits_.map.pairs().empty()) return;
    std::set<Device> present = devices_present(outline_);
    if (edits_.map_strings) present.merge(devices_of_changeable_strings(document_));
    std::vector<std::string> names;
    names.reserve(present.size());
    for (const Device& device : present) names.push_back(escaped(device.str()));
    for (const auto& pair : edits_.map.pairs()) {
      if (std::ranges::any_of(present, [&](const Device& device) { return matches(pair.first, device); }))
        continue;
      report_.warnings.push_back(
          text("Nothing in {} is on {}, so mapping it changes nothing. {}", document_.name,
               escaped(pair.first.str()),
               names.empty() ? "It holds no tensors." : text("It has {}.", listed(names, 10))));
    }
  }

  void note_rules(const Placements& placements) {
    if (placements.empty()) return;
    std::vector<bool> remains(graph_.size());
    for (const NodeId node : reachable_nodes(document_)) remains[node] = true;
    for (const auto& [node, rule] : placements) {
      if (!remains[node]) continue;
      node_rules_[node] = rule;
      for (const StorageId id : storages_of(graph_, node)) {
        const std::size_t earlier = std::exchange(storage_rules_[id], rule);
        if (earlier != kNoRule && edits_.place[earlier].second != edits_.place[rule].second)
          fail_conflicting_rules(id, earlier, rule);
      }
    }
  }

  [[noreturn]] void fail_conflicting_rules(StorageId id, std::size_t first, std::size_t second) const {
    const std::vector<std::string> paths = paths_using(outline_, {&id, 1}).front();
    fail(ErrorKind::unsupported,
         text("the rules {} and {} put one storage of {} on two devices: that of {}.",
              rule_text(edits_.place[first]), rule_text(edits_.place[second]), document_.name, listed(paths)),
         paths.size() > 1 ? "Tied tensors and views share memory, so place them together."
                          : "Let only one rule select it. A device map can move whatever no rule selects.");
  }

  void count_moves(const std::vector<Device>& targets) {
    std::map<std::pair<Device, Device>, EditReport::Move> moves;
    const auto tally = [&](StorageId id) -> EditReport::Move* {
      const Device& from = document_.storages[id].device;
      const Device& to = targets[id];
      return from == to ? nullptr : &moves.try_emplace({from, to}, EditReport::Move{from, to}).first->second;
    };
    for (const StorageId id : used_) {
      if (EditReport::Move* move = tally(id)) move->nbytes += document_.storages[id].blob.size();
    }
    for (EntryId id = 0; id < outline_.size(); ++id) {
      const std::vector<StorageId> storages = storages_of(graph_, outline_[id].node);
      if (EditReport::Move* move = storages.empty() ? nullptr : tally(storages.front())) ++move->tensors;
    }
    for (auto& [devices, move] : moves) report_.moves.push_back(std::move(move));
  }

  /// A wrapper subclass has no data of its own, so it follows the tensors in its attributes.
  Device wrapper_target(EntryId id, const Device& saved, const std::vector<Device>& targets) const {
    for (EntryId inner = id + 1; inner < outline_[id].end; ++inner) {
      for (const StorageId storage : storages_of(graph_, outline_[inner].node)) {
        if (document_.storages[storage].device == saved) return targets[storage];
      }
    }
    return saved.is_meta() ? saved : value_target(outline_[id].node, saved);
  }

  Device value_target(NodeId node, const Device& saved) const {
    if (const auto rule = node_rules_.find(node); rule != node_rules_.end())
      return edits_.place[rule->second].second;
    return edits_.map.is_function() ? saved : edits_.map(saved);
  }

  void move_wrappers(const std::vector<Device>& targets) {
    for (EntryId id = 0; id < outline_.size(); ++id) {
      const NodeId node = outline_[id].node;
      if (!is_wrapper(graph_, node) || outline_[id].same_as != kNoEntry) continue;
      const Device saved = device_of(document_, node);
      const Device target = wrapper_target(id, saved, targets);
      if (target == saved) continue;
      const NodeId parts = graph_.add_container(Kind::tuple, graph_.items(graph_.tensor(node).parts));
      graph_.items(parts)[kWrapperDevice] = add_device(graph_, target);
      transaction_.assign(graph_.tensor(node).parts, parts);
    }
  }

  void move_values(NodeId first_new) {
    std::vector<std::pair<NodeId, NodeId>> in_place;
    for (const EntryId id : device_values(outline_)) {
      const Entry& entry = outline_[id];
      const Device saved = as_device(graph_, entry.node).value_or(Device());
      const Device target = value_target(entry.node, saved);
      if (target == saved || entry.node >= first_new) continue;
      // Outside a program, the node may be shared with a key, which must not change.
      const NodeId moved = add_device(graph_, target);
      report_.device_values.push_back({outline_.path(id), saved, target});
      if (is_program_device(graph_, entry.node)) {
        in_place.emplace_back(entry.node, moved);
        continue;
      }
      replace_value(document_, outline_, id, moved, transaction_);
    }
    // A program's patches refer to these nodes. They change last, since one may have several paths.
    for (const auto& [node, moved] : in_place)
      transaction_.assign(graph_.object(node).args, graph_.object(moved).args);
  }

  Document& document_;
  Graph& graph_;
  const Outline& outline_;
  const Edits& edits_;
  Transaction& transaction_;
  EditReport& report_;
  std::vector<StorageId> used_;
  std::vector<std::size_t> storage_rules_;
  std::unordered_map<NodeId, std::size_t> node_rules_;
};

}  // namespace

Placements choose_placements(const Outline& outline, const Edits& edits, EditReport& report) {
  Placements placements;
  std::vector<std::string> selectors;
  selectors.reserve(edits.place.size());
  for (const auto& rule : edits.place) selectors.push_back(rule.first);
  const std::vector<std::vector<EntryId>> tops = select_each(outline, selectors);
  std::vector<bool> selected(outline.size());
  for (std::size_t rule = 0; rule < tops.size(); ++rule) {
    const std::size_t before = placements.size();
    std::vector<EntryId> entries = flag_subtrees(outline, tops[rule], selected);
    std::ranges::sort(entries);
    for (const EntryId id : entries) {
      selected[id] = false;
      const NodeId node = outline[id].node;
      if (outline.is_tensor(id) || follows_edits(outline.document(), node))
        placements.emplace_back(node, rule);
    }
    if (placements.size() == before) {
      report.warnings.push_back(
          text("The rule {} selects no tensor, so it changes nothing.", rule_text(edits.place[rule])));
    }
  }
  return placements;
}

void move_devices(Document& document, const Outline& outline, const Edits& edits,
                  const Placements& placements, NodeId first_new, Transaction& transaction,
                  EditReport& report) {
  Mover(document, outline, edits, transaction, report).run(placements, first_new);
}

void assign_devices(Document& document, std::span<const std::pair<StorageId, Device>> devices) {
  const Outline outline(document, {});
  const Edits none;
  Transaction transaction;
  EditReport ignored;
  Mover mover(document, outline, none, transaction, ignored);
  std::vector<Device> targets = mover.current_devices();
  for (const auto& [id, device] : devices) targets.at(id) = device;
  mover.move_storages(targets);
  transaction.commit();
}

std::set<Device> devices_present(const Outline& outline) {
  const Document& document = outline.document();
  std::set<Device> present;
  for (EntryId id = 0; id < outline.size(); ++id) {
    if (outline.is_tensor(id)) present.insert(device_of(document, outline[id].node));
  }
  for (const EntryId id : device_values(outline))
    present.insert(as_device(document.graph, outline[id].node).value_or(Device()));
  for (const DeviceBinding& binding : bindings_in(document)) present.insert(binding.type);
  return present;
}

}  // namespace ferry::detail
