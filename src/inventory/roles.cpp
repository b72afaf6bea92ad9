#include "inventory/roles.h"

#include <algorithm>
#include <functional>
#include <initializer_list>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "base/text.h"
#include "graph/values.h"

namespace ferry::detail {
namespace {

using Names = std::initializer_list<std::string_view>;

bool is_among(std::string_view name, Names names) { return std::ranges::find(names, name) != names.end(); }

/// True if one of `words` stands in `name` between characters that are not letters.
bool has_word(std::string_view name, Names words) {
  const auto is_letter = [](char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); };
  for (std::size_t start = 0, end = 0; start < name.size(); start = end + 1) {
    for (end = start; end < name.size() && is_letter(name[end]);) ++end;
    if (end > start && is_among(lowercase(name.substr(start, end - start)), words)) return true;
  }
  return false;
}

std::string_view name_of(const Entry& entry) {
  return entry.segment.type == Segment::Type::name ? entry.segment.text : std::string_view();
}

std::string_view last_part(std::string_view key) { return key.substr(key.rfind('.') + 1); }

bool names_a_weight(std::string_view key) {
  const std::string_view name = last_part(key);
  return is_among(name, {"weight", "bias", "w", "kernel", "qweight"}) || name.starts_with("weight_") ||
         name.starts_with("bias_") || name.ends_with("proj_weight") || name.ends_with("proj_bias");
}

bool names_a_copy(std::string_view name) {
  return has_word(name, {"ema", "swa", "shadow", "teacher", "averaged"});
}

bool names_a_model(std::string_view name) {
  return name.ends_with("state_dict") || is_among(name, {"params", "weights"}) ||
         has_word(name, {"model", "net"});
}

bool names_host_state(std::string_view key) {
  return has_word(key, {"rng"}) || key.find(".quant_state.") != std::string_view::npos ||
         is_among(last_part(key),
                  {"batch_sizes", "_extra_state", "random_state", "random_states", "_frozen_fingerprints"});
}

/// What the containers above a tensor say about it.
enum class Zone : std::uint8_t {
  loose,
  model,
  optimizer,
  progress,   ///< A trainer's scores and schedules.
  host,       ///< RNG state, an optimizer's settings or a device mesh.
  attribute,  ///< Below another tensor.
};

/// What a container's direct children say about it.
struct Contents {
  bool tensors = false;  ///< At any depth.
  bool weights = false;
  bool dotted_weights = false;
  bool is_module = false;
  bool is_optimizer = false;
};

struct Place {
  Zone zone = Zone::loose;
  ScopeId scope = 0;
  bool all_weights = false;  ///< Named as a model, but with no tensor that is named as a weight.
};

class Inference {
 public:
  Inference(const Outline& outline, std::span<const EntryId> entries, std::span<TensorRow> rows)
      : outline_(outline),
        entries_(entries),
        rows_(rows),
        contents_(outline.size()),
        places_(outline.size()) {}

  ScopeTree run() {
    survey();
    std::size_t row = 0;
    for (EntryId id = 0; id < outline_.size() && row < rows_.size(); ++id) {
      if (contents_[id].tensors) places_[id] = place_of(id);
      if (id != entries_[row]) continue;
      rows_[row].role = role_of(id, rows_[row]);
      tree_.of_row.push_back(rows_[row].device.is_meta() ? kNoScope : scope_of(id));
      ++row;
    }
    if (std::ranges::none_of(rows_, [](const TensorRow& r) { return r.role == Role::parameter; })) {
      // Names say nothing, so the file is taken for one model.
      for (TensorRow& r : rows_) r.role = r.role == Role::unregistered ? Role::parameter : r.role;
    }
    return std::move(tree_);
  }

 private:
  using Prefix = std::pair<ScopeId, std::string_view>;
  struct PrefixHash {
    std::size_t operator()(const Prefix& prefix) const {
      return std::hash<std::string_view>()(prefix.second) * 31 + prefix.first;
    }
  };

  [[nodiscard]] bool is_weight(EntryId id) const {
    const Graph& graph = outline_.document().graph;
    const Entry& entry = outline_[id];
    return graph.is(entry.node, Kind::tensor) &&
           (graph.tensor(entry.node).parameter || names_a_weight(name_of(entry)));
  }

  void survey() {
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

  [[nodiscard]] Place above(EntryId id) const { return id == 0 ? Place{} : places_[outline_[id].parent]; }

  Place place_of(EntryId id) {
    const Place outer = above(id);
    const std::string_view name = name_of(outline_[id]);
    const Contents contents = contents_[id];
    const bool is_mesh = outer.zone == Zone::attribute && is_among(name, {"_spec", "_metadata_cache"});
    if (outer.zone == Zone::host || is_mesh || name == "param_groups" || names_host_state(name)) {
      return {Zone::host, outer.scope};
    }
    if (contents.is_optimizer || has_word(name, {"optimizer", "optimizers", "optim"})) {
      return {Zone::optimizer, outer.scope};
    }
    // A pickled optimizer can be the first to reach a module.
    if (outer.zone == Zone::optimizer && !contents.is_module) return outer;
    if (outline_.is_tensor(id)) return {Zone::attribute, scope_of(id)};
    if (outer.zone == Zone::attribute || is_among(name, {"_parameters", "_buffers", "_modules"}))
      return outer;
    return place_of_container(outer, name, contents);
  }

  Place place_of_container(const Place& outer, std::string_view name, Contents contents) {
    const bool in_model = outer.zone == Zone::model;
    const bool has_weights = contents.weights || contents.is_module;
    const bool is_model =
        contents.dotted_weights || names_a_copy(name) || (!in_model && (has_weights || names_a_model(name)));
    const ScopeId scope = tree_.add(outer.scope, is_model);
    if (is_model) return {Zone::model, scope, !has_weights};
    if (in_model) return {Zone::model, scope, outer.all_weights && !has_weights};
    const bool is_progress = has_word(name, {"callbacks", "loops", "scheduler", "schedulers", "scaler"});
    return {is_progress ? Zone::progress : outer.zone, scope};
  }

  /// The module that a dotted key names, below the scope of its container.
  ScopeId scope_of(EntryId id) {
    ScopeId scope = above(id).scope;
    if (!mixed_) return scope;
    std::string_view key = name_of(outline_[id]);
    for (std::size_t dot = key.find('.'); dot != std::string_view::npos; dot = key.find('.')) {
      const std::string_view module = key.substr(0, dot);
      const auto [found, is_new] = modules_.try_emplace({scope, module});
      if (is_new) found->second = tree_.add(scope, names_a_copy(module));
      scope = found->second;
      key.remove_prefix(dot + 1);
    }
    return scope;
  }

  [[nodiscard]] bool is_bookkeeping(EntryId id, const TensorRow& row) const {
    const Zone zone = above(id).zone;
    const std::string_view key = name_of(outline_[id]);
    if (zone == Zone::host || (row.storage && outline_.document().storages[*row.storage].host_only))
      return true;
    if (zone == Zone::model && is_weight(id)) return false;
    if (names_host_state(key)) return true;
    if (row.dtype == DType::uint8 && row.shape.size() == 1 && has_word(key, {"generator", "random"}))
      return true;
    if (row.shape.size() > 1 || (row.shape.size() == 1 && row.shape[0] != 1)) return false;
    if (zone == Zone::optimizer) return has_word(key, {"step", "steps", "mu", "eta", "lr"});
    if (zone == Zone::progress || is_among(key, {"step", "global_step", "epoch", "iteration"})) return true;
    // A loss or a score beside the model. PyTorch mixes CPU scalars with tensors on any device.
    return zone == Zone::loose && row.shape.empty() && row.device.is_cpu();
  }

  [[nodiscard]] Role role_of(EntryId id, const TensorRow& row) const {
    if (is_bookkeeping(id, row)) return Role::bookkeeping;
    const Place place = above(id);
    if (place.zone == Zone::optimizer) return Role::optimizer_state;
    if (place.zone != Zone::model) return Role::unregistered;
    const EntryId holder = outline_[id].parent;
    if (name_of(outline_[holder]) == "_buffers") return Role::buffer;
    if (place.all_weights || is_weight(id) || name_of(outline_[holder]) == "_parameters")
      return Role::parameter;
    return contents_[holder].weights && !contents_[holder].is_module ? Role::buffer : Role::unregistered;
  }

  const Outline& outline_;
  std::span<const EntryId> entries_;
  std::span<TensorRow> rows_;
  std::vector<Contents> contents_;
  std::vector<Place> places_;
  std::unordered_map<Prefix, ScopeId, PrefixHash> modules_;
  ScopeTree tree_;
  /// On one device there are no strays, so splitting every key into modules would be wasted.
  bool mixed_ = std::ranges::adjacent_find(rows_, std::not_equal_to<>(), &TensorRow::device) != rows_.end();
};

}  // namespace

ScopeTree infer_roles(const Outline& outline, std::span<const EntryId> entries, std::span<TensorRow> rows) {
  return Inference(outline, entries, rows).run();
}

}  // namespace ferry::detail
