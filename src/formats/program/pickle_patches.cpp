#include "formats/program/pickle_patches.h"

#include <algorithm>
#include <map>
#include <unordered_map>

#include "base/devices.h"
#include "codec/pickle_opcodes.h"
#include "formats/program/export_json.h"
#include "graph/values.h"

namespace ferry::detail {
namespace {

constexpr std::size_t kLongestPatchedString = 4096;

/// Python pickles a device with an index as the call `device(type, index)`. Given where the type ends, this
/// returns the patch that leaves the type as the only argument.
std::optional<Patch> without_index(std::string_view pickle, std::size_t at) {
  const auto is = [&](std::size_t offset, Op op) {
    return offset < pickle.size() && pickle[offset] == static_cast<char>(op);
  };
  at += is(at, Op::binput) ? 2U : is(at, Op::long_binput) ? 5U : is(at, Op::memoize) ? 1U : 0U;
  if (!is(at, Op::binint1) || !is(at + 2, Op::tuple2)) return std::nullopt;
  return Patch{.range = {at, 3}, .before = "\x85"};  // This is TUPLE1.
}

}  // namespace

PatchedPickle::PatchedPickle(std::string bytes, Document& document)
    : document_(document),
      graph_(document.graph),
      bytes_(memory_source(document.name, std::move(bytes))),
      first_(static_cast<NodeId>(document.graph.size())) {
  Cursor cursor(*bytes_, document.name);
  root_ = read_pickle(cursor, graph_, {.spans = &spans_});
  end_ = static_cast<NodeId>(graph_.size());
  for (NodeId node = first_; node < end_; ++node) {
    const NodeId id = graph_.is(node, Kind::persistent) ? graph_.items(node).front() : kNoNode;
    if (graph_.is(id, Kind::tuple) && graph_.items(id).size() >= 5 &&
        graph_.is(graph_.items(id)[3], Kind::string))
      tags_.emplace_back(node, graph_.items(id)[3]);
  }
}

const PickleSpans::StringUse* PatchedPickle::use_of(NodeId string) const {
  const auto found = std::ranges::lower_bound(spans_.strings, string, {}, &PickleSpans::StringUse::node);
  const bool usable = found != spans_.strings.end() && found->node == string &&
                      graph_.bytes(string).size() <= kLongestPatchedString;
  return usable && !patched_.contains(string) ? &*found : nullptr;
}

void PatchedPickle::add(NodeId string, Patch patch) {
  patch.saved = current_device(document_, patch);
  const PickleSpans::StringUse* use = use_of(string);
  if (use == nullptr) return document_.program->unpatchable.push_back(std::move(patch));
  patch.range = use->opcode;
  patch.pickled = true;
  patches_.push_back(std::move(patch));
  patched_.insert(string);
  patched_originals_.insert(use->original);
}

std::vector<NodeId> PatchedPickle::tags_as_devices() {
  std::map<std::string_view, NodeId> known;
  std::vector<NodeId> devices;
  for (const auto& [id, tag] : std::exchange(tags_, {})) {
    if (use_of(tag) == nullptr) continue;
    const auto [device, is_new] = known.try_emplace(graph_.bytes(tag));
    if (is_new) devices.push_back(device->second = add_device(graph_, Device::from_tag(device->first)));
    add(tag, {.node = device->second});
  }
  return devices;
}

void PatchedPickle::add_device_call(NodeId call, NodeId subject) {
  const std::span<const NodeId> args = graph_.items(graph_.object(call).args);
  const PickleSpans::StringUse* use = use_of(args.front());
  if (args.size() == 1 || use == nullptr) return add(args.front(), {.node = subject});
  const std::optional<Patch> index =
      without_index({reinterpret_cast<const char*>(bytes_->memory()), bytes_->size()},
                    use->opcode.offset + use->opcode.size);
  if (index) patches_.push_back(*index);
  add(index ? args.front() : kNoNode, {.node = subject});
}

/// A string that the class's code passes to `torch.device` is a device, and becomes one in the graph.
void PatchedPickle::add_device_attributes(NodeId object) {
  const Object& call = graph_.object(object);
  if (!graph_.is(call.callable, Kind::global) || !graph_.is(call.state, Kind::dict)) return;
  const auto& classes = document_.program->classes;
  const auto found = classes.find(graph_.bytes(call.callable));
  if (found == classes.end() || found->second.device_attributes.empty() ||
      !patched_.insert(call.state).second)
    return;
  const std::span<NodeId> pairs = graph_.items(call.state);
  for (std::size_t i = 0; i < pairs.size(); i += 2) {
    if (graph_.is(pairs[i], Kind::string) && found->second.device_attributes.contains(graph_.bytes(pairs[i])))
      add_device_strings(pairs[i + 1]);
  }
}

void PatchedPickle::add_device_strings(NodeId& holder) {
  const ScriptClass::Names& keys = document_.program->device_keys;
  for (std::vector<NodeId*> pending{&holder}; !pending.empty();) {
    NodeId& value = *pending.back();
    pending.pop_back();
    if (graph_.is(value, Kind::string)) {
      const NodeId string = value;
      if (const std::optional<Device> device = known_device(graph_.bytes(string)))
        add(string, {.node = value = add_device(graph_, *device)});
      continue;
    }
    const NodeId container =
        graph_.is_call(value, "torch.jit._pickle", "restore_type_tag") ? graph_.object(value).args : value;
    const bool is_dict = graph_.is(container, Kind::dict);
    if (!is_dict && !graph_.is(container, Kind::list) && !graph_.is(container, Kind::tuple)) continue;
    if (!patched_.insert(container).second) continue;
    const std::span<NodeId> items = graph_.items(container);
    for (std::size_t i = is_dict ? 1 : 0; i < items.size(); i += is_dict ? 2 : 1) {
      const bool has_name = is_dict && !keys.empty() && graph_.is(items[i - 1], Kind::string);
      if (!has_name || keys.contains(graph_.bytes(items[i - 1]))) pending.push_back(&items[i]);
    }
  }
}

void PatchedPickle::add_device_texts(const ScriptClass::Names& texts) {
  for (NodeId node = first_; node < end_ && !texts.empty(); ++node) {
    if (!graph_.is(node, Kind::tuple)) continue;
    for (NodeId& item : graph_.items(node)) {
      if (use_of(item) != nullptr && graph_.is(item, Kind::string) && texts.contains(graph_.bytes(item)))
        add_device_strings(item);
    }
  }
}

/// A fake tensor has no data, and is pickled as the JSON of its metadata. It is listed as its device.
void PatchedPickle::add_fake_tensors() {
  std::unordered_map<std::string_view, std::vector<NodeId>> calls;
  for (NodeId node = first_; node < end_; ++node) {
    if (!graph_.is_call(node, "torch._export.serde.serialize", "_reconstruct_fake_tensor")) continue;
    const std::span<const NodeId> args = graph_.items(graph_.object(node).args);
    if (!args.empty() && graph_.is(args[0], Kind::bytes) &&
        graph_.bytes(args[0]).size() <= kLongestPatchedString)
      calls[graph_.bytes(args[0])].push_back(node);
  }
  if (calls.empty()) return;
  std::unordered_map<std::string_view, Patch> patches;
  for (const auto& [metadata, nodes] : calls) {
    const ExportJson json(std::string(metadata), document_.name, "of a fake tensor");
    const Patch* device = json.device(json.find(json.root(), "device", Kind::dict));
    if (device == nullptr) continue;
    // The nodes share one payload, so they move together.
    const NodeId value = add_device(graph_, device->saved);
    for (const NodeId node : nodes) graph_.replace(node, value);
    patches[metadata] = {.before = metadata.substr(0, device->range.offset),
                         .after = metadata.substr(device->range.offset + device->range.size),
                         .node = value,
                         .spelling = Patch::Spelling::json};
  }
  std::unordered_set<std::string_view> spelled;
  for (const PickleSpans::StringUse& use : spans_.strings) {
    const auto found = use_of(use.node) != nullptr ? patches.find(graph_.bytes(use.node)) : patches.end();
    if (found == patches.end()) continue;
    add(use.node, found->second);
    spelled.insert(found->first);
  }
  for (const auto& [metadata, patch] : patches) {
    if (!spelled.contains(metadata)) add(kNoNode, patch);
  }
}

void PatchedPickle::add_other_uses() {
  for (const PickleSpans::StringUse& use : spans_.strings) {
    if (use.node != use.original && patched_originals_.contains(use.original) && !patched_.contains(use.node))
      patches_.push_back({.range = use.opcode, .before = graph_.bytes(use.node), .pickled = true});
  }
  for (const Extent frame : spans_.frames) patches_.push_back({.range = frame});
}

std::vector<Patch> PatchedPickle::finish(const ScriptClass::Names& device_texts) {
  std::unordered_set<StorageId> tagged;
  for (const auto& [id, tag] : tags_) {
    if (!graph_.is(id, Kind::storage)) continue;
    const StorageId storage = graph_.storage(id).id;
    if (document_.storages[storage].saved_as_host_copy) continue;
    tagged.insert(storage);
    add(tag, {.storage = storage});
  }
  std::map<NodeId, NodeId> wrappers;
  for (NodeId node = first_; node < end_; ++node) {
    if (const StorageId storage = own_storage(graph_, node);
        storage != kNoStorage && tagged.insert(storage).second)
      add(kNoNode, {.storage = storage});
    if (!graph_.is(node, Kind::tensor) || graph_.tensor(node).kind != TensorKind::wrapper) continue;
    const NodeId device = graph_.items(graph_.tensor(node).parts)[kWrapperDevice];
    // A Parameter and the tensor that it wraps are two nodes, and the later one is in the outline.
    wrappers.insert_or_assign(device, node);
  }
  for (const auto& [device, wrapper] : wrappers)
    as_device(graph_, device) ? add_device_call(device, wrapper) : add(device, {.node = wrapper});
  for (NodeId node = first_; node < end_; ++node) {
    if (!graph_.is(node, Kind::object) || wrappers.contains(node)) continue;
    as_device(graph_, node) ? add_device_call(node, node) : add_device_attributes(node);
  }
  add_device_texts(device_texts);
  add_fake_tensors();
  add_other_uses();
  std::ranges::sort(patches_, {}, [](const Patch& patch) { return patch.range.offset; });
  return std::move(patches_);
}

}  // namespace ferry::detail
