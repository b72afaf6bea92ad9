// Saving values and modules.
#include "ops/save.h"

#include "base/fail.h"
#include "bridge.h"
#include "capture.h"
#include "exclusion.h"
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
  Captured captured = capture(value, "the checkpoint to save", true);
  Document& document = captured.document;
  warn(apply_edits(document, {.drop = options.drop, .map = options.map.resolve(devices_in(document))})
           .warnings);
  const OutputPlan plan = plan_output(document, format_for_name(path));
  write_output(document, plan, *create_file(path, options.durable));
  warn(plan.warnings);
}

}  // namespace
}  // namespace detail

Value state_dict(const torch::nn::Module& module) {
  c10::impl::GenericDict state = detail::new_dict();
  for (const detail::TreeModule& owner : detail::module_tree(const_cast<torch::nn::Module&>(module))) {
    for (const auto& tensors : {owner.module->named_parameters(false), owner.module->named_buffers(false)}) {
      for (const auto& item : tensors) state.insert(owner.prefix + item.key(), item.value().detach());
    }
  }
  return state;
}

void save(const Value& value, const std::filesystem::path& path, const CheckpointOptions& options) {
  if (options.optimizer != nullptr || !options.values.empty() || !options.exclude.empty()) {
    detail::fail(ErrorKind::argument, "the options optimizer, values and exclude are for saving a module.",
                 "Pass the module, or use drop.");
  }
  detail::write_value(value, path, options);
}

void save(torch::nn::Module& module, const std::filesystem::path& path, const CheckpointOptions& options) {
  Value state = state_dict(module);
  const std::vector<std::string> keys = state.keys();
  const detail::Exclusion excluded(options.exclude, keys);
  for (const std::string& key : keys) {
    if (excluded(key)) state.erase(key);
  }
  Value checkpoint = Value::dict({{"state_dict", state}});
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
