// Loads values, modules and optimizers.
#include <torch/csrc/jit/api/module.h>

#include <unordered_set>
#include <utility>

#include "base/fail.h"
#include "bridge.h"
#include "capture.h"
#include "formats/formats.h"
#include "graph/program.h"
#include "materialise.h"
#include "module_fill.h"
#include "module_tree.h"
#include "ops/device_report.h"
#include "ops/edit.h"
#include "optimizers.h"
#include "script_fill.h"

namespace ferry {
namespace detail {
namespace {

/// Applies the options' edits, and returns the devices that the file was saved on.
std::vector<Device> edit_for_loading(Document& document, const LoadOptions& options) {
  std::vector<Device> saved = devices_in(document);
  Edits edits{
      .keep = options.keep, .drop = options.drop, .map = options.map.resolve(saved), .root = options.root};
  for (const auto& [selector, device] : options.place)
    edits.place.emplace_back(selector, typed_device(device, saved));
  warn(input_warnings(document));
  warn(apply_edits(document, edits).warnings);
  // A program's code is no value.
  std::erase_if(document.sections, [](const RootSection& section) {
    return section.name == kCodeSection || section.name == kBytecodeSection;
  });
  return saved;
}

/// Returns `options` with the defaults that loading into a module has.
LoadOptions with_module_defaults(LoadOptions options, const Document& document) {
  const Graph& graph = document.graph;
  if (!options.root && graph.mapping(graph.find(document.root, "state_dict")) != kNoNode)
    options.root = "state_dict";
  if (!moves_tensors(options))
    options.map = "cpu";  // The module keeps its devices, so the file's need not exist.
  return options;
}

WantsTensor state_and_keys_of(const NamedTensors& targets) {
  std::unordered_set<std::string> keys;
  for (const auto& [key, tensor] : targets) keys.insert(key);
  return [keys = std::move(keys)](const ModuleTensor& tensor) {
    return tensor.in_state_dict || keys.contains(tensor.key);
  };
}

/// Opens a file and makes the options' edits. Its root may still be a whole module.
StateSource open_for_module(const std::filesystem::path& path, const LoadOptions& options) {
  StateSource source{open_document(path), {}};
  const LoadOptions reading = with_module_defaults(options, source.document);
  source.origin.path_prefix = root_path_prefix(source.document, reading.root);
  source.saved_devices = edit_for_loading(source.document, reading);
  return source;
}

/// Reads no tensor data until the checks have passed, and then reads it straight into the targets.
std::pair<KeyReport, std::vector<at::Tensor>> stream_state(const NamedTensors& targets,
                                                           const std::filesystem::path& path,
                                                           const LoadOptions& options) {
  StateSource source = open_for_module(path, options);
  flatten_to_state_dict(source.document, state_and_keys_of(targets), source.origin);
  const ModuleFill fill(targets, source, options);
  warn(left_behind_warnings(source.document, source.origin));
  fill.apply();
  return {fill.report(), fill.targets()};
}

/// After a load that put all of a TorchScript module's weights on one device, moves its code there too.
void follow_script_weights(torch::jit::Module& module, const std::vector<at::Tensor>& filled) {
  const auto is_elsewhere = [&](const at::Tensor& tensor) {
    return tensor.device() != filled.front().device();
  };
  const auto is_packed = [](const ScriptValue& held) { return held.packed; };
  const ScriptContents contents = script_contents(module);
  if (!filled.empty() && std::ranges::none_of(filled, is_elsewhere) &&
      std::ranges::none_of(contents.attributes, is_packed) &&
      std::ranges::none_of(contents.constants, is_packed))
    to(module, {.device = filled.front().device()});
}

/// A whole checkpoint in memory, as hooks and the caller of resume() get it.
class LoadedCheckpoint {
 public:
  LoadedCheckpoint(const std::filesystem::path& path, const LoadOptions& options) {
    Document document = open_document(path);
    LoadOptions reading = with_module_defaults(options, document);
    root_ = std::exchange(reading.root, std::nullopt);
    format_ = document.format;
    file = document.name;
    const std::vector<Device> saved = edit_for_loading(document, reading);
    if (format_ == Format::pt2) document.sections.clear();  // They would pass for keys of its state dict.
    value = materialise(document, saved);
  }

  /// Returns the state dict as `value` has it now. No tensor data is copied.
  [[nodiscard]] StateSource state() const {
    Captured captured = capture(value, file);
    StateSource source{std::move(captured.document), {}, {}, std::move(captured.tensors)};
    source.document.format = format_;
    source.origin.path_prefix = root_path_prefix(source.document, root_);
    apply_edits(source.document, {.root = root_});
    flatten_to_state_dict(source.document, state_and_keys_of({}), source.origin);
    return source;
  }

  std::string file;
  Value value;

 private:
  Format format_;
  std::optional<std::string> root_;
};

/// After a load that moved tensors, moves those that the file did not have to the same devices, and calls the
/// Movables' hooks.
void follow_weights(const std::vector<TreeModule>& tree, const std::vector<at::Tensor>& filled) {
  std::unordered_set<const void*> loaded;
  for (const at::Tensor& tensor : filled) loaded.insert(tensor.unsafeGetTensorImpl());
  std::vector<std::optional<c10::Device>> devices(tree.size());
  for (std::size_t i = tree.size(); i-- > 0;) {
    std::optional<c10::Device> own;
    for_each_own_tensor(tree[i], [&](const std::string& /*path*/, Role /*role*/, const at::Tensor& tensor) {
      if (!own && loaded.contains(tensor.unsafeGetTensorImpl())) own = tensor.device();
    });
    if (own) devices[i] = own;
    if (devices[i]) devices[tree[i].parent] = devices[i];
  }
  for (std::size_t i = 1; i < tree.size(); ++i) {
    if (!devices[i]) devices[i] = devices[tree[i].parent];
  }
  std::unordered_set<MovableBase*> notified;
  for (std::size_t i = tree.size(); i-- > 0 && devices[i];) {
    move_tensors({tree[i]}, {.device = devices[i]}, loaded);
    auto* movable = dynamic_cast<MovableBase*>(tree[i].module);
    if (movable != nullptr && notified.insert(movable).second)
      MovableAccess::notify(*movable, {.device = devices[i]});
  }
}

Value optimizer_state_in(const LoadedCheckpoint& checkpoint, const LoadOptions& options) {
  if (options.optimizer_root) return checkpoint.value[*options.optimizer_root];
  for (const char* usual : {"optimizer_states/0", "optimizer"}) {
    if (checkpoint.value.contains(usual)) return checkpoint.value[usual];
  }
  fail(ErrorKind::mismatch,
       checkpoint.file + " has no optimizer state under optimizer_states/0 or optimizer.",
       "Give its path as .optimizer_root, or load only the weights with load_into.");
}

CheckpointHooks* hooks_of(const TreeModule& owner) { return dynamic_cast<CheckpointHooks*>(owner.module); }

/// Loads the whole checkpoint into memory, lets the hooks edit it, and copies from it.
std::pair<Value, KeyReport> load_and_copy(torch::nn::Module& module, torch::optim::Optimizer* optimizer,
                                          const std::filesystem::path& path, const LoadOptions& options) {
  const std::vector<TreeModule> tree = module_tree(module);
  LoadedCheckpoint checkpoint(path, options);
  for (const TreeModule& owner : tree) {
    if (CheckpointHooks* hooks = hooks_of(owner)) hooks->on_load_checkpoint(checkpoint.value, owner.prefix);
  }
  StateSource source = checkpoint.state();
  const ModuleFill fill(state_tensors(module), source, options);
  const std::function<void()> restore_optimizer =
      optimizer != nullptr
          ? prepare_optimizer(*optimizer, optimizer_state_in(checkpoint, options), checkpoint.file)
          : [] {};
  fill.apply();
  if (moves_tensors(options)) follow_weights(tree, fill.targets());
  restore_optimizer();
  return {checkpoint.value, fill.report()};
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
  const std::vector<Device> saved = detail::edit_for_loading(document, options);
  return detail::materialise(document, saved);
}

KeyReport load_into(torch::nn::Module& module, const std::filesystem::path& path,
                    const LoadOptions& options) {
  const std::vector<detail::TreeModule> tree = detail::module_tree(module);
  if (std::ranges::any_of(tree, detail::hooks_of))
    return detail::load_and_copy(module, nullptr, path, options).second;
  const auto [report, filled] = detail::stream_state(detail::state_tensors(module), path, options);
  if (detail::moves_tensors(options)) detail::follow_weights(tree, filled);
  return report;
}

KeyReport load_into(torch::jit::Module& module, const std::filesystem::path& path,
                    const LoadOptions& options) {
  detail::StateSource source = detail::open_for_module(path, options);
  const detail::ScriptFill script(module, source, options);
  const detail::ModuleFill fill(script.targets(), source, options);
  fill.apply();
  KeyReport report = fill.report();
  script.apply(report);
  if (detail::moves_tensors(options)) detail::follow_script_weights(module, fill.targets());
  return report;
}

Value resume(torch::nn::Module& module, torch::optim::Optimizer& optimizer, const std::filesystem::path& path,
             const LoadOptions& options) {
  return detail::load_and_copy(module, &optimizer, path, options).first;
}

}  // namespace ferry
