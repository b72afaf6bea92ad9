#include "module_fill.h"

#include <ATen/ops/empty_like.h>

#include <algorithm>
#include <unordered_set>

#include "base/fail.h"
#include "bridge.h"
#include "materialise.h"
#include "module_exclusions.h"
#include "storages.h"
#include "stream_into.h"

namespace ferry::detail {
namespace {

/// Returns a slot for each of `targets`, followed by one for each other key that is left out.
std::vector<StateSlot> slots_for(const NamedTensors& targets, KeySet left_out) {
  std::vector<StateSlot> slots;
  for (const auto& [key, tensor] : targets) {
    if (left_out.erase(key) > 0) {
      slots.push_back({.key = key, .optional = true});
    } else {
      require_memory(key, tensor);
      slots.push_back(
          {key, tensor.sizes().vec(), reinterpret_cast<std::uintptr_t>(tensor.unsafeGetTensorImpl())});
    }
  }
  for (const std::string& key : left_out) slots.push_back({.key = key, .optional = true});
  return slots;
}

/// Compares two tensors that start at the same address.
bool is_same_view(const at::Tensor& a, const at::Tensor& b) {
  return a.dtype() == b.dtype() && a.sizes() == b.sizes() && a.strides() == b.strides();
}

}  // namespace

ModuleFill::ModuleFill(const NamedTensors& targets, StateSource& source, const LoadOptions& options)
    : ModuleFill(targets, keys_left_out(targets, source.document, options), source, options) {}

ModuleFill::ModuleFill(const NamedTensors& targets, const LeftOut& left_out, StateSource& source,
                       const LoadOptions& options)
    : reader_(source.document, slots_for(targets, left_out.keys), options.strict, source.origin,
              ApiLanguage::cpp),
      report_{reader_.match().missing, reader_.match().unexpected} {
  report_.unexpected_keys.insert(report_.unexpected_keys.end(), left_out.unexpected.begin(),
                                 left_out.unexpected.end());
  std::unordered_set<const void*> seen;
  for (std::size_t slot = targets.size(); slot-- > 0;) {  // If two keys name one tensor, the last wins.
    const auto& [key, tensor] = targets[slot];
    if (reader_.match().values[slot] != kNoNode && !left_out.keys.contains(key) &&
        seen.insert(tensor.unsafeGetTensorImpl()).second)
      assignments_.push_back({slot, key, tensor});
  }
  std::ranges::reverse(assignments_);
  find_values(source);
  if (moves_tensors(options)) allocate_on_new_devices();
}

/// Verifies the values that will be streamed, and gives each other assignment its value.
void ModuleFill::find_values(StateSource& source) {
  std::vector<std::size_t> streamed;
  std::vector<std::size_t> built;
  std::vector<Assignment*> waiting;
  const auto assign = [&](Assignment& assignment, const c10::IValue& value) {
    const at::Tensor& target = assignment.target;
    if (!value.isTensor() || value.toTensor().layout() != target.layout() ||
        value.toTensor().is_quantized() != target.is_quantized()) {
      fail(ErrorKind::mismatch,
           c10::str(escaped(assignment.key), " is another kind of tensor in ", source.document.name,
                    " than in the module, which is unchanged."),
           "Exclude it, or convert it in on_load_checkpoint.");
    }
    const at::Tensor tensor = value.toTensor().detach();
    assignment.value = tensor.sizes() == target.sizes() ? tensor : tensor.squeeze();
  };
  for (Assignment& assignment : assignments_) {
    const Tensor* streamable = reader_.streamable(assignment.slot);
    if (const auto found = source.in_memory.find(reader_.match().values[assignment.slot]);
        found != source.in_memory.end()) {
      assign(assignment, found->second);
    } else if (streamable != nullptr && is_dense(assignment.target)) {
      streamed.push_back(assignment.slot);
    } else {
      built.push_back(assignment.slot);
      waiting.push_back(&assignment);
    }
  }
  require_storage_devices(source.document, reader_.storages(streamed), source.saved_devices);
  reader_.verify(streamed);
  if (built.empty()) return;
  reader_.narrow(built, {});
  const c10::impl::GenericDict values =
      materialise(source.document, source.saved_devices).ivalue().toGenericDict();
  for (Assignment* assignment : waiting) assign(*assignment, values.at(assignment->key));
}

void ModuleFill::allocate_on_new_devices() {
  const Document& document = reader_.document();
  // Two separate tensors must not become tied by adopting one value.
  std::unordered_set<const void*> adopted;
  std::unordered_map<const void*, const Assignment*> by_address;
  for (Assignment& assignment : assignments_) {
    const at::Tensor target = assignment.target.detach();
    const at::Tensor& value = assignment.value;
    const c10::Device device =
        value.defined()
            ? value.device()
            : c10::Device(document.storages[reader_.streamable(assignment.slot)->storage].device.str());
    if (device == target.device()) continue;
    const bool strided = target.layout() == at::kStrided;
    const Assignment*& twin = by_address[strided ? target.const_data_ptr() : nullptr];
    if (strided && twin != nullptr && is_same_view(twin->target, target) &&
        twin->new_data.device() == device) {
      assignment.new_data = twin->new_data;  // Two tensors that are the same view of one storage stay tied.
      continue;
    }
    twin = strided ? &assignment : nullptr;
    const bool adopts =
        value.defined() &&
        (!strided || (value.strides() == target.strides() && value.is_non_overlapping_and_dense() &&
                      adopted.insert(value.storage().unsafeGetStorageImpl()).second));
    if (adopts) {
      assignment.new_data = value.to(target.scalar_type(), false, !strided);
      continue;
    }
    assignment.new_data = at::empty_like(target, target.options().device(device));
    if (value.defined()) assignment.new_data.copy_(value);
  }
}

void ModuleFill::apply() const {
  const at::NoGradGuard no_grad;
  std::vector<StreamTarget> streamed;
  for (const auto& [slot, key, target, value, new_data] : assignments_) {
    if (!value.defined()) streamed.push_back({slot, new_data.defined() ? new_data : target});
  }
  try {
    stream_into(reader_, streamed);
  } catch (const Error& error) {
    throw Error(error.kind(), error.cause() + " The module may be partly loaded.", error.remedy(),
                error.system_code());
  }
  reader_.require_unchanged_input();
  for (const auto& [slot, key, target, value, new_data] : assignments_) {
    if (new_data.defined()) {
      target.set_data(new_data);
      if (target.grad().defined()) target.mutable_grad() = target.grad().to(new_data.device());
    } else if (value.defined()) {
      target.copy_(value);
    }
  }
}

std::vector<at::Tensor> ModuleFill::targets() const {
  std::vector<at::Tensor> tensors;
  tensors.reserve(assignments_.size());
  for (const Assignment& assignment : assignments_) tensors.push_back(assignment.target);
  return tensors;
}

}  // namespace ferry::detail
