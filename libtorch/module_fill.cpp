#include "module_fill.h"

#include <unordered_map>
#include <unordered_set>

#include "base/fail.h"
#include "base/limits.h"
#include "capture.h"
#include "exclusion.h"
#include "load/state_match.h"
#include "ops/edit.h"
#include "value_items.h"

namespace ferry::detail {
namespace {

void drop_excluded(Document& document, const Exclusion& excluded) {
  Graph& graph = document.graph;
  if (!graph.is(document.root, Kind::dict)) return;
  std::vector<NodeId> kept;
  const std::span<const NodeId> pairs = graph.items(document.root);
  for (std::size_t i = 0; i < pairs.size(); i += 2) {
    if (!graph.is(pairs[i], Kind::string) || !excluded(graph.bytes(pairs[i])))
      kept.insert(kept.end(), {pairs[i], pairs[i + 1]});
  }
  document.root = graph.add_container(Kind::dict, kept);
}

/// Of two tensors that start at one address.
bool is_same_view(const at::Tensor& a, const at::Tensor& b) {
  return a.dtype() == b.dtype() && a.sizes() == b.sizes() && a.strides() == b.strides();
}

}  // namespace

ModuleFill::ModuleFill(const NamedTensors& targets, const Value& checkpoint,
                       const std::optional<std::string>& root, const LoadOptions& options,
                       const std::string& file) {
  // The core judges documents, and making one of a value copies no data.
  Captured captured = capture(checkpoint, file, false);
  apply_edits(captured.document, {.root = root});
  std::vector<std::string> keys;
  for (const auto& [key, tensor] : targets) keys.push_back(key);
  const Exclusion excluded(options.exclude, keys);
  drop_excluded(captured.document, excluded);

  std::vector<StateSlot> slots;
  std::vector<at::Tensor> tensors;
  for (const auto& [key, tensor] : targets) {
    if (excluded(key)) continue;
    if (tensor.is_meta())
      fail(ErrorKind::unsupported,
           "the module's " + key + " is on meta, where LibTorch cannot give it memory.",
           "Build the module on a real device.");
    slots.push_back({key, tensor.sizes().vec(),
                     reinterpret_cast<std::uintptr_t>(tensor.unsafeGetTensorImpl()),
                     key.ends_with("num_batches_tracked")});
    tensors.push_back(tensor);
  }
  StateMatch match =
      match_state(captured.document, slots, options.strict, root ? *root + '/' : "", ApiLanguage::cpp);
  for (std::size_t i = 0; i < slots.size(); ++i) {
    if (match.values[i] == kNoNode) continue;
    const at::Tensor value = captured.tensors.at(match.values[i]).detach();
    if (value.layout() != tensors[i].layout() || value.is_quantized() != tensors[i].is_quantized()) {
      fail(ErrorKind::mismatch,
           c10::str(slots[i].key, " is another kind of tensor in ", file,
                    " than in the module, which is unchanged."),
           "Exclude it, or convert it in on_load_checkpoint.");
    }
    copies_.emplace_back(tensors[i], value.sizes() == tensors[i].sizes() ? value : value.squeeze());
  }
  report_ = {std::move(match.missing), std::move(match.unexpected)};
}

void ModuleFill::apply(bool to_their_devices) const {
  const at::NoGradGuard no_grad;
  std::unordered_set<const void*> taken;  // A value that two separate tensors get must not tie them.
  // Two tensors that were one view of the same memory stay so. By address: what it was, and what it is now.
  std::unordered_map<const void*, std::pair<at::Tensor, at::Tensor>> moved;
  for (const auto& [target, value] : copies_) {
    if (!to_their_devices || target.device() == value.device()) {
      target.copy_(value);
      continue;
    }
    const bool dense = target.layout() == at::kStrided;
    auto& [was, is] = moved[dense ? target.const_data_ptr() : nullptr];
    if (!dense || !was.defined() || !is_same_view(was, target) || is.device() != value.device()) {
      const bool is_free = dense && taken.insert(value.storage().unsafeGetStorageImpl()).second &&
                           value.is_non_overlapping_and_dense();
      was = target.detach();
      is = value.to(target.scalar_type(), false, !is_free);
    }
    target.set_data(is);
    if (target.grad().defined()) target.mutable_grad() = target.grad().to(value.device());
  }
}

std::vector<at::Tensor> ModuleFill::targets() const {
  std::vector<at::Tensor> tensors;
  tensors.reserve(copies_.size());
  for (const auto& copy : copies_) tensors.push_back(copy.first);
  return tensors;
}

Value flattened_module(const Value& module, bool scripted) {
  c10::impl::GenericDict state = new_dict();
  std::vector<std::pair<std::string, Value>> pending{{"", module}};
  for (std::size_t next = 0; next < pending.size(); ++next) {
    const auto [prefix, owner] = pending[next];
    if (pending.size() > kMaxNodes / 100) fail_limit("the module", "it has too many submodules");
    const auto add = [&, &prefix = prefix](const Value& table) {
      for (const ValueItem& item : items_of(table.ivalue())) {
        if (item.segment().type != Segment::Type::name) continue;
        const std::string key = prefix + item.key.toStringRef();
        if (item.value.isTensor()) state.insert(key, item.value);
        if (item.value.isGenericDict()) pending.emplace_back(key + '.', item.value);
      }
    };
    if (scripted) add(owner);
    for (const char* table : {"_parameters", "_buffers", "_modules"}) {
      if (!scripted && owner.contains(table)) add(owner[table]);
    }
    for (const ValueItem& name : owner.contains("_non_persistent_buffers_set")
                                     ? items_of(owner["_non_persistent_buffers_set"].ivalue())
                                     : std::vector<ValueItem>()) {
      static_cast<void>(state.erase(prefix + Value(name.value).string()));
    }
  }
  return state;
}

}  // namespace ferry::detail
