#include "inventory/roles.h"

#include <algorithm>
#include <functional>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "graph/values.h"
#include "inventory/bookkeeping.h"
#include "inventory/names.h"

namespace ferry::detail {
namespace {

std::string_view name_of(const Entry& entry) {
  return entry.segment.type == Segment::Type::name ? entry.segment.text : std::string_view();
}

bool names_a_weight(std::string_view key) {
  const std::string_view name = last_part(key);
  return is_among(name, {"weight", "bias", "w", "kernel", "qweight"}) || name.starts_with("weight_") ||
         name.starts_with("bias_") || name.ends_with("proj_weight") || name.ends_with("proj_bias");
}

bool names_a_model(std::string_view name) {
  return name.ends_with("state_dict") || is_among(name, {"params", "weights"}) ||
         has_word(name, {"model", "net"});
}

bool names_an_optimizer(std::string_view name) {
  return has_word(name, {"optimizer", "optimizers", "optim"});
}

/// A dotted key without its trailing list indices. "param_groups.0.betas.1" has the prefix "param_groups.0."
/// and the field "betas".
struct SplitKey {
  std::string_view prefix;
  std::string_view field;

  explicit SplitKey(std::string_view key) : field(last_part(key)) {
    while (field.size() < key.size() && is_integer_text(field)) {
      key.remove_suffix(field.size() + 1);
      field = last_part(key);
    }
    prefix = key.substr(0, key.size() - field.size());
  }
};

/// The part of a checkpoint that a container belongs to.
enum class Section : std::uint8_t {
  other,
  model,
  optimizer,
  settings,   ///< An optimizer's parameter groups or defaults.
  trainer,    ///< A trainer's scores and schedules.
  host_data,  ///< RNG state, a device mesh, or a parameter group's references to its parameters.
  attribute,  ///< The attributes of a tensor.
};

/// What a container's direct children reveal about it.
struct Contents {
  bool tensors = false;  ///< This alone counts descendants at any depth.
  bool weights = false;
  bool dotted_weights = false;
  bool is_module = false;
  bool is_optimizer = false;
};

/// What a container passes down to its children.
struct Context {
  Section section = Section::other;
  ScopeId scope = 0;
  bool all_weights = false;  ///< It is named like a model, but none of its tensors is named like a weight.
};

/// The telling fields among the keys that share a container and a dotted prefix.
struct Siblings {
  bool step = false;
  bool running_average = false;
  bool is_lbfgs = false;
  bool is_scheduler = false;
};

/// A dotted prefix, or one part of it, within the container or scope that has the number.
using Prefix = std::pair<std::uint32_t, std::string_view>;
struct PrefixHash {
  std::size_t operator()(const Prefix& prefix) const {
    return std::hash<std::string_view>()(prefix.second) * 31 + prefix.first;
  }
};

class RoleInference {
 public:
  /// With `find_modules`, dotted keys are split into a scope for each module. Only the stray rule needs that.
  RoleInference(const Outline& outline, bool find_modules)
      : outline_(outline),
        graph_(outline.document().graph),
        find_modules_(find_modules),
        contents_(outline.size()),
        contexts_(outline.size()) {
    summarise_containers();
    for (EntryId id = 0; id < outline.size(); ++id) {
      if (contents_[id].tensors) contexts_[id] = context_of(id);
    }
  }

  ScopeTree assign_roles(std::span<const EntryId> entries, std::span<TensorRow> rows) {
    for (std::size_t i = 0; i < rows.size(); ++i) {
      rows[i].role = role_of(entries[i], rows[i]);
      tree_.of_row.push_back(rows[i].device.is_meta() ? kNoScope : scope_of(entries[i]));
    }
    if (std::ranges::none_of(rows, [](const TensorRow& row) { return row.role == Role::parameter; })) {
      // No name marks a weight, so the whole file counts as one model.
      for (TensorRow& row : rows) row.role = row.role == Role::unregistered ? Role::parameter : row.role;
    }
    return std::move(tree_);
  }

  /// Collects the facts for the bookkeeping rule, except for the device.
  TensorFacts facts_of(EntryId id, DType dtype, Dims shape) {
    EntryId named = id;
    while (outline_[named].slot == Entry::Slot::item) named = outline_[named].parent;
    const SplitKey key(name_of(outline_[named]));
    // A nested tensor has -1 for a ragged dimension.
    const bool is_ragged = std::ranges::any_of(shape, [](std::int64_t size) { return size < 0; });
    const std::uint64_t elements = is_ragged ? 0 : element_count(shape);
    std::optional<Holder> holder = holder_by_section(id);
    if (!holder && elements == 1 && named != 0 && !is_weight(id))
      holder = holder_by_siblings(outline_[named].parent, key.prefix);
    return {.holder = holder.value_or(default_holder(id)),
            .key = name_of(outline_[id]),
            .field = key.field,
            .elements = elements,
            .dimensions = shape.size(),
            .is_uint8 = dtype == DType::uint8,
            .in_file = true};
  }

 private:
  [[nodiscard]] bool is_parameter(EntryId id) const {
    return graph_.is(outline_[id].node, Kind::tensor) && graph_.tensor(outline_[id].node).parameter;
  }

  [[nodiscard]] bool is_weight(EntryId id) const {
    return is_parameter(id) ||
           (graph_.is(outline_[id].node, Kind::tensor) && names_a_weight(name_of(outline_[id])));
  }

  void summarise_containers() {
    for (EntryId id = outline_.size(); id-- > 1;) {
      const std::string_view name = name_of(outline_[id]);
      Contents& parent = contents_[outline_[id].parent];
      parent.tensors |= contents_[id].tensors || outline_.is_tensor(id);
      parent.is_module |= name == "_parameters" || name == "_modules";
      parent.is_optimizer |= name == "param_groups";
      if (!is_weight(id)) continue;
      parent.weights = true;
      parent.dotted_weights |= name.find('.') != std::string_view::npos;
    }
  }

  [[nodiscard]] Context parent_context(EntryId id) const {
    return id == 0 ? Context{} : contexts_[outline_[id].parent];
  }

  Context context_of(EntryId id) {
    const Context outer = parent_context(id);
    const std::string_view name = name_of(outline_[id]);
    const Contents contents = contents_[id];
    const bool is_mesh = outer.section == Section::attribute && is_among(name, {"_spec", "_metadata_cache"});
    const bool leaves_settings = outer.section == Section::settings &&
                                 (name == "params" || contents.is_module || outline_.is_tensor(id));
    if (outer.section == Section::host_data || is_mesh || leaves_settings || names_host_data(name))
      return {Section::host_data, outer.scope};
    const bool is_defaults = name == "defaults" && contents_[outline_[id].parent].is_optimizer;
    if (outer.section == Section::settings || name == "param_groups" || is_defaults)
      return {Section::settings, outer.scope};
    // A module is no optimizer, even if it is named like one or a pickled optimizer is the first to reach it.
    if (!contents.is_module &&
        (outer.section == Section::optimizer || contents.is_optimizer || names_an_optimizer(name))) {
      return {Section::optimizer, outer.scope};
    }
    if (outline_.is_tensor(id)) return {Section::attribute, scope_of(id)};
    if (outer.section == Section::attribute || is_among(name, {"_parameters", "_buffers", "_modules"}))
      return outer;
    return context_with_new_scope(outer, name, contents);
  }

  Context context_with_new_scope(const Context& outer, std::string_view name, Contents contents) {
    const bool in_model = outer.section == Section::model;
    const bool has_weights = contents.weights || contents.is_module;
    const bool is_model =
        contents.dotted_weights || names_a_copy(name) || (!in_model && (has_weights || names_a_model(name)));
    const ScopeId scope = tree_.add(outer.scope, is_model);
    if (is_model) return {Section::model, scope, !has_weights};
    if (in_model) return {Section::model, scope, outer.all_weights && !has_weights};
    const bool is_trainer = has_word(name, {"callbacks", "loops", "scheduler", "schedulers", "scaler"});
    return {is_trainer ? Section::trainer : outer.section, scope};
  }

  /// Returns the scope of the module that a dotted key names, which lies below the scope of its container.
  ScopeId scope_of(EntryId id) {
    ScopeId scope = parent_context(id).scope;
    if (!find_modules_) return scope;
    std::string_view key = name_of(outline_[id]);
    for (std::size_t dot = key.find('.'); dot != std::string_view::npos; dot = key.find('.')) {
      const std::string_view module = key.substr(0, dot);
      const auto [found, is_new] = modules_.try_emplace({scope, module});
      if (is_new) found->second = tree_.add_submodule(scope, module);
      scope = found->second;
      key.remove_prefix(dot + 1);
    }
    return scope;
  }

  /// Returns the holder if the enclosing containers leave no doubt about it.
  [[nodiscard]] std::optional<Holder> holder_by_section(EntryId id) const {
    switch (parent_context(id).section) {
      case Section::host_data: return Holder::host_data;
      case Section::settings: return is_parameter(id) ? Holder::host_data : Holder::optimizer_settings;
      case Section::optimizer:  // A dict with weights in it is a model's, whatever its name is.
        return contents_[outline_[id].parent].weights ? Holder::module : Holder::optimizer_state;
      default: return std::nullopt;
    }
  }

  /// Recognises an optimizer or a scheduler by its fields. That also works where it has been flattened into
  /// dotted keys, such as "optim.state.0.step" in a safetensors file.
  std::optional<Holder> holder_by_siblings(EntryId container, std::string_view prefix) {
    if (contents_[container].is_module || name_of(outline_[container]) == "_buffers") return std::nullopt;
    if (has_word(prefix, {"param_groups"})) return Holder::optimizer_settings;
    if (!siblings_) siblings_ = index_siblings();
    const auto found = siblings_->find({container, prefix});
    if (found == siblings_->end()) return std::nullopt;
    const Siblings& siblings = found->second;
    if (siblings.is_scheduler) return Holder::scheduler;
    if (siblings.is_lbfgs) return Holder::optimizer_state;
    // A model may have a buffer named "step" as well, so that takes a second sign.
    const bool has_state_prefix =
        prefix.starts_with("state.") || prefix.find(".state.") != std::string_view::npos;
    if (siblings.step && (siblings.running_average || has_state_prefix || names_an_optimizer(prefix)))
      return Holder::optimizer_state;
    return std::nullopt;
  }

  using SiblingIndex = std::unordered_map<Prefix, Siblings, PrefixHash>;

  [[nodiscard]] SiblingIndex index_siblings() const {
    SiblingIndex index;
    for (EntryId id = 1; id < outline_.size(); ++id) {
      const SplitKey key(name_of(outline_[id]));
      if (!is_among(key.field, {"step", "exp_avg", "ax", "prev_flat_grad", "_last_lr"})) continue;
      if (parent_context(id).section == Section::optimizer) continue;  // Its section already tells.
      Siblings& siblings = index[{outline_[id].parent, key.prefix}];
      siblings.step |= key.field == "step";
      siblings.running_average |= key.field == "exp_avg" || key.field == "ax";
      siblings.is_lbfgs |= key.field == "prev_flat_grad";
      siblings.is_scheduler |= key.field == "_last_lr";
    }
    return index;
  }

  [[nodiscard]] Holder default_holder(EntryId id) const {
    switch (parent_context(id).section) {
      case Section::other: return Holder::other;
      case Section::trainer: return Holder::trainer;
      default: return Holder::module;
    }
  }

  Role role_of(EntryId id, const TensorRow& row) {
    if (row.storage && outline_.document().storages[*row.storage].host_only) return Role::bookkeeping;
    // A trace keeps Python's numbers as scalars on the CPU, which mix with tensors on any device.
    if (outline_.document().program && row.shape.empty() && row.device.is_cpu() && !is_weight(id))
      return Role::bookkeeping;
    const Context context = parent_context(id);
    const EntryId container = id == 0 ? 0 : outline_[id].parent;
    const bool is_buffer = name_of(outline_[container]) == "_buffers";
    if (context.section == Section::model && is_weight(id)) return is_buffer ? Role::buffer : Role::parameter;
    TensorFacts tensor = facts_of(id, row.dtype, row.shape);
    tensor.on_cpu = row.device.is_cpu();
    if (stays_on_host(tensor)) return Role::bookkeeping;
    if (context.section == Section::optimizer) return Role::optimizer_state;
    if (context.section != Section::model) return Role::unregistered;
    if (is_buffer) return Role::buffer;
    if (context.all_weights || name_of(outline_[container]) == "_parameters") return Role::parameter;
    return contents_[container].weights && !contents_[container].is_module ? Role::buffer
                                                                           : Role::unregistered;
  }

  const Outline& outline_;
  const Graph& graph_;
  bool find_modules_;
  std::vector<Contents> contents_;
  std::vector<Context> contexts_;
  std::unordered_map<Prefix, ScopeId, PrefixHash> modules_;
  std::optional<SiblingIndex> siblings_;  ///< It is built when the first scalar needs it.
  ScopeTree tree_;
};

}  // namespace

ScopeTree infer_roles(const Outline& outline, std::span<const EntryId> entries, std::span<TensorRow> rows) {
  // A file with one device has no strays, so splitting its keys into modules would be wasted work.
  const bool has_several_devices =
      std::ranges::adjacent_find(rows, std::not_equal_to<>(), &TensorRow::device) != rows.end();
  return RoleInference(outline, has_several_devices).assign_roles(entries, rows);
}

std::vector<bool> tensors_that_keep_dtype(const Outline& outline) {
  const Graph& graph = outline.document().graph;
  RoleInference inference(outline, false);
  std::vector<bool> keeps(graph.size());
  for (EntryId id = 0; id < outline.size(); ++id) {
    const NodeId node = outline[id].node;
    if (!graph.is(node, Kind::tensor)) continue;
    const Tensor& tensor = graph.tensor(node);
    if (keeps_dtype(inference.facts_of(id, tensor.dtype, tensor.shape))) keeps[node] = true;
  }
  return keeps;
}

}  // namespace ferry::detail
