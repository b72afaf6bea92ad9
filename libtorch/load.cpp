// Loading values, modules and optimizers.
#include <torch/csrc/jit/api/module.h>

#include <unordered_set>

#include "base/fail.h"
#include "bridge.h"
#include "formats/formats.h"
#include "materialise.h"
#include "module_fill.h"
#include "module_tree.h"
#include "ops/device_report.h"
#include "ops/edit.h"
#include "optimizers.h"

namespace ferry {
namespace detail {
namespace {

Value edit_and_build(Document& document, const LoadOptions& options) {
  const std::vector<Device> saved = devices_in(document);
  Edits edits{
      .keep = options.keep, .drop = options.drop, .map = options.map.resolve(saved), .root = options.root};
  for (const auto& [selector, device] : options.place)
    edits.place.emplace_back(selector, typed_device(device, saved));
  if (document.trailing_bytes > 0)
    warn({document.name + " holds more bytes, perhaps another save, which are not read."});
  warn(apply_edits(document, edits).warnings);
  return materialise(document, saved);
}

/// A checkpoint that is on its way into a module.
class ModuleSource {
 public:
  /// Unless `whole`, only the state dict is read.
  ModuleSource(const std::filesystem::path& path, const LoadOptions& options, bool whole)
      : options_(options), moves_(!options.map.empty() || !options.place.empty()), root_(options.root) {
    Document document = open_document(path);
    file = document.name;
    scripted_ = document.format == Format::torchscript;
    if (!root_ && document.graph.mapping(document.graph.find(document.root, "state_dict")) != kNoNode)
      root_ = "state_dict";
    LoadOptions reading = options;
    reading.root.reset();
    if (!moves_) reading.map = "cpu";  // The module's own devices count, so the file's need not exist.
    if (!whole && root_ && reading.keep.empty()) reading.keep = {*root_};
    checkpoint = edit_and_build(document, reading);
  }

  [[nodiscard]] ModuleFill plan(const NamedTensors& targets) const {
    const Value chosen = root_ && checkpoint.contains(*root_) ? checkpoint[*root_]
                         : root_                              ? Value()
                                                              : checkpoint;
    if (chosen.ivalue().isGenericDict() && (scripted_ || chosen.contains("_parameters"))) {
      return {targets, flattened_module(chosen, scripted_), std::nullopt, options_, file};
    }
    return {targets, checkpoint, root_, options_, file};
  }

  [[nodiscard]] bool moves() const { return moves_; }

  std::string file;
  Value checkpoint;

 private:
  const LoadOptions& options_;
  bool moves_;
  bool scripted_ = false;
  std::optional<std::string> root_;
};

NamedTensors tensors_of(const torch::nn::Module& module) {
  NamedTensors tensors;
  for (const auto& named : {module.named_parameters(), module.named_buffers()}) {
    for (const auto& item : named) tensors.emplace_back(item.key(), item.value());
  }
  return tensors;
}

/// After a load that moved tensors, brings along what the file did not have, and tells the Movables.
void follow_weights(const std::vector<TreeModule>& tree, const std::vector<at::Tensor>& filled) {
  std::unordered_set<const void*> loaded;
  for (const at::Tensor& tensor : filled) loaded.insert(tensor.unsafeGetTensorImpl());
  std::vector<std::optional<c10::Device>> homes(tree.size());
  for (std::size_t i = tree.size(); i-- > 0;) {
    std::optional<c10::Device> own;
    for_each_own_tensor(tree[i], [&](const std::string& /*path*/, Role /*role*/, const at::Tensor& tensor) {
      if (!own && loaded.contains(tensor.unsafeGetTensorImpl())) own = tensor.device();
    });
    if (own) homes[i] = own;
    if (homes[i]) homes[tree[i].parent] = homes[i];
  }
  for (std::size_t i = 1; i < tree.size(); ++i) {
    if (!homes[i]) homes[i] = homes[tree[i].parent];
  }
  std::unordered_set<MovableBase*> notified;
  for (std::size_t i = tree.size(); i-- > 0 && homes[i];) {
    move_tensors({tree[i]}, {.device = homes[i]}, loaded);
    auto* movable = dynamic_cast<MovableBase*>(tree[i].module);
    if (movable != nullptr && notified.insert(movable).second)
      MovableAccess::notify(*movable, {.device = homes[i]});
  }
}

Value optimizer_state_in(const ModuleSource& source, const LoadOptions& options) {
  if (options.optimizer_root) return source.checkpoint[*options.optimizer_root];
  for (const char* usual : {"optimizer_states/0", "optimizer"}) {
    if (source.checkpoint.contains(usual)) return source.checkpoint[usual];
  }
  fail(ErrorKind::mismatch, source.file + " has no optimizer state under optimizer_states/0 or optimizer.",
       "Give its path as .optimizer_root, or load only the weights with load_into.");
}

std::pair<Value, KeyReport> restore(torch::nn::Module& module, torch::optim::Optimizer* optimizer,
                                    const std::filesystem::path& path, const LoadOptions& options) {
  const std::vector<TreeModule> tree = module_tree(module);
  const auto hooks_of = [](const TreeModule& owner) { return dynamic_cast<CheckpointHooks*>(owner.module); };
  ModuleSource source(path, options, optimizer != nullptr || std::ranges::any_of(tree, hooks_of));
  for (const TreeModule& owner : tree) {
    if (CheckpointHooks* hooks = hooks_of(owner)) hooks->on_load_checkpoint(source.checkpoint, owner.prefix);
  }
  const ModuleFill fill = source.plan(tensors_of(module));
  const std::function<void()> restore_optimizer =
      optimizer != nullptr ? prepare_optimizer(*optimizer, optimizer_state_in(source, options), source.file)
                           : [] {};
  fill.apply(source.moves());
  if (source.moves()) follow_weights(tree, fill.targets());
  restore_optimizer();
  return {source.checkpoint, fill.report()};
}

}  // namespace
}  // namespace detail

Value load(const std::filesystem::path& path, const LoadOptions& options) {
  if (!options.exclude.empty() || !options.strict || options.optimizer_root) {
    detail::fail(ErrorKind::argument,
                 "the options exclude, strict and optimizer_root are for loading into a module.",
                 "Pass the module to load_into, or use drop.");
  }
  detail::Document document = detail::open_document(path);
  return detail::edit_and_build(document, options);
}

KeyReport load_into(torch::nn::Module& module, const std::filesystem::path& path,
                    const LoadOptions& options) {
  return detail::restore(module, nullptr, path, options).second;
}

KeyReport load_into(torch::jit::Module& module, const std::filesystem::path& path,
                    const LoadOptions& options) {
  detail::NamedTensors tensors;
  for (const auto& item : module.named_parameters()) tensors.emplace_back(item.name, item.value);
  for (const auto& item : module.named_buffers()) tensors.emplace_back(item.name, item.value);
  const detail::ModuleSource source(path, options, false);
  const detail::ModuleFill fill = source.plan(tensors);
  fill.apply(source.moves());
  return fill.report();
}

Value resume(torch::nn::Module& module, torch::optim::Optimizer& optimizer, const std::filesystem::path& path,
             const LoadOptions& options) {
  return detail::restore(module, &optimizer, path, options).first;
}

}  // namespace ferry
