// Saves values and modules.
#include "ops/save.h"

#include "base/fail.h"
#include "bridge.h"
#include "capture.h"
#include "formats/formats.h"
#include "module_exclusions.h"
#include "module_tree.h"
#include "ops/device_report.h"
#include "ops/edit.h"
#include "optimizers.h"
#include "tensorferry/torch/checkpoint.h"
#include "value_items.h"

namespace ferry {
namespace detail {
namespace {

void write_value(const Value& value, const std::filesystem::path& path, const CheckpointOptions& options) {
  Captured captured = capture(value, "the checkpoint to save");
  Document& document = captured.document;
  warn(apply_edits(document, {.drop = options.drop, .map = options.map.resolve(devices_in(document))})
           .warnings);
  prepare_to_read(captured);
  warn(save_document(document, path, {.durable = options.durable}).warnings);
}

Value state_without(const torch::nn::Module& module, const std::vector<std::string>& exclude) {
  const NamedTensors tensors = state_tensors(module);
  const KeySelectors excluded = checked_selectors(exclude, tensors);
  c10::impl::GenericDict state = new_dict();
  for (const auto& [key, tensor] : tensors) {
    if (!excluded.selects(key)) state.insert(key, tensor.detach());
  }
  return state;
}

}  // namespace
}  // namespace detail

Value state_dict(const torch::nn::Module& module) { return detail::state_without(module, {}); }

void save(const Value& value, const std::filesystem::path& path, const CheckpointOptions& options) {
  if (options.optimizer != nullptr || !options.values.empty() || !options.exclude.empty()) {
    detail::fail(ErrorKind::argument, "the options optimizer, values and exclude are for saving a module.",
                 "Pass the module, or use drop.");
  }
  detail::write_value(value, path, options);
}

void save(torch::nn::Module& module, const std::filesystem::path& path, const CheckpointOptions& options) {
  Value checkpoint = Value::dict({{"state_dict", detail::state_without(module, options.exclude)}});
  if (options.optimizer != nullptr)
    checkpoint.set("optimizer_states", Value::list({detail::optimizer_state_dict(*options.optimizer)}));
  for (const auto& [key, value] : options.values) {
    if (!checkpoint.ivalue().toGenericDict().insert(key, value.ivalue()).second) {
      detail::fail(ErrorKind::argument,
                   "the checkpoint would have two entries named " + detail::escaped(key) + ".",
                   "Give your value another name.");
    }
  }
  for (const detail::TreeModule& owner : detail::module_tree(module)) {
    if (auto* hooks = dynamic_cast<CheckpointHooks*>(owner.module))
      hooks->on_save_checkpoint(checkpoint, owner.prefix);
  }
  const bool bare =
      detail::format_for_name(path) == OutputFormat::safetensors && checkpoint.keys().size() == 1;
  detail::write_value(bare ? checkpoint["state_dict"] : checkpoint, path, options);
}

}  // namespace ferry
