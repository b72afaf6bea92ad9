#include "ops/cast_choice.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "base/text.h"
#include "graph/selection.h"
#include "graph/values.h"
#include "inventory/names.h"
#include "inventory/roles.h"
#include "io/filters.h"
#include "ops/quantization_scales.h"

namespace ferry::detail {
namespace {

bool is_float_tensor(const Graph& graph, NodeId node) {
  return graph.is(node, Kind::tensor) && is_castable(graph.tensor(node).dtype);
}

/// Returns a value that is equal for tied tensors.
auto tie_of(const Graph& graph, NodeId node) {
  using Sizes = std::vector<std::int64_t>;
  const Tensor& t = graph.tensor(node);
  const bool has_memory = t.storage != kNoStorage && element_count(t.shape) > 0;
  return std::tuple(has_memory ? kNoNode : node, t.storage, t.offset, t.dtype,
                    Sizes(t.shape.begin(), t.shape.end()), Sizes(t.strides.begin(), t.strides.end()));
}

/// Returns the narrowest dtype that holds every value of both.
DType common_float(DType a, DType b) {
  if (a == b) return a;
  return a == DType::float64 || b == DType::float64 ? DType::float64 : DType::float32;
}

}  // namespace

CastChoice::CastChoice(const Outline& input, const Edits& edits, EditReport& report)
    : input_(input), graph_(input.document().graph), edits_(edits), wishes_(input.size()) {
  std::vector<std::string> selectors;
  selectors.reserve(edits.cast_rules.size());
  for (const auto& rule : edits.cast_rules) selectors.push_back(rule.first);
  const std::vector<std::vector<EntryId>> tops = select_each(input, selectors);
  std::vector<bool> selected(input.size());
  for (std::size_t rule = 0; rule < tops.size(); ++rule) {
    bool selects_floats = false;
    for (const EntryId id : flag_subtrees(input, tops[rule], selected)) {
      selected[id] = false;
      wishes_[id] = {.rank = rule + 1};
      selects_floats = selects_floats || is_float_tensor(graph_, input[id].node);
    }
    const Selector selector(selectors[rule]);
    const bool ends_in_name = selector.dotted_prefix() && !selector.last_literals().back().empty();
    for (const EntryId id : tops[rule])
      wishes_[id].is_named = ends_in_name && selector.names(selector.size() - 1, input[id].segment);
    if (selects_floats) continue;
    report.warnings.push_back(text(
        "The rule '{}={}' selects no tensor of float64, float32, float16 or bfloat16, so it changes nothing.",
        escaped(selectors[rule]), to_string(edits.cast_rules[rule].second)));
  }
}

std::optional<DType> CastChoice::dtype_of(const Wish& wish) const {
  return wish.rank == 0 ? edits_.cast : edits_.cast_rules[wish.rank - 1].second;
}

/// Tied tensors stay tied, so they all follow the last rule that selects one of them.
CastChoice::Wishes CastChoice::wishes_with_ties(const Outline& outline, EditReport& report) const {
  if (edits_.cast_rules.empty()) return {};
  std::vector<bool> remains(graph_.size());
  for (EntryId id = 0; id < outline.size(); ++id) remains[outline[id].node] = true;
  std::map<decltype(tie_of(graph_, 0)), std::vector<EntryId>> ties;
  for (EntryId id = 0; id < input_.size(); ++id) {
    const NodeId node = input_[id].node;
    if (remains[node] && is_float_tensor(graph_, node)) ties[tie_of(graph_, node)].push_back(id);
  }
  Wishes wishes;
  std::vector<std::string> followers;
  for (const auto& [tie, entries] : ties) {
    const EntryId leader = std::ranges::max(entries, {}, [&](EntryId id) { return wishes_[id].rank; });
    for (const EntryId id : entries) {
      wishes[input_[id].node] = wishes_[leader];
      const DType own = graph_.tensor(input_[id].node).dtype;
      if (dtype_of(wishes_[id]).value_or(own) != dtype_of(wishes_[leader]).value_or(own))
        followers.push_back(text("{} follows {}", input_.path(id), input_.path(leader)));
    }
  }
  if (!followers.empty()) {
    report.warnings.push_back(
        text("Tied tensors have one dtype, so {}.{}", listed(followers),
             edits_.untie ? "" : " To cast them apart, add --untie (untie in the API)."));
  }
  return wishes;
}

CastTargets CastChoice::decide(const Outline& outline, EditReport& report) const {
  const Wishes wishes = wishes_with_ties(outline, report);
  const std::vector<bool> is_bookkeeping = tensors_that_keep_dtype(outline);
  CastTargets targets;
  std::map<DType, std::size_t> counts;
  std::vector<std::string> wrappers;
  for (EntryId id = 0; id < outline.size(); ++id) {
    const NodeId node = outline[id].node;
    if (!graph_.is(node, Kind::tensor)) continue;
    const Tensor& tensor = graph_.tensor(node);
    const Wish wish = wishes.contains(node) ? wishes.at(node) : Wish();
    const DType dtype = dtype_of(wish).value_or(tensor.dtype);
    const auto changes = [&](NodeId part) {
      return is_float_tensor(graph_, part) && graph_.tensor(part).dtype != dtype;
    };
    if (tensor.kind == TensorKind::wrapper) {  // Only its class knows which dtypes its inner tensors need.
      if (changes(node)) wrappers.push_back(outline.path(id));
      id = outline[id].end - 1;
    } else if (changes(node) && (!is_bookkeeping[node] || wish.is_named)) {
      ++report.cast_tensors;
      ++counts[dtype];
      targets[node] = dtype;
      if (const std::vector<NodeId> parts = inner_tensors(graph_, node);
          !parts.empty() && changes(parts.front()))
        targets[parts.front()] = dtype;
    }
  }
  for (const auto& [dtype, tensors] : counts) report.casts.push_back({dtype, tensors});
  if (!wrappers.empty())
    report.warnings.push_back(text("Wrapper subclasses are not cast: {}.", listed(wrappers)));
  warn_of_rounded_scales(targets, report);
  return targets;
}

void CastChoice::warn_of_rounded_scales(const CastTargets& targets, EditReport& report) const {
  std::vector<std::string> paths;
  std::map<std::string, DType> kept;  // A rule for each of these selectors would lose nothing.
  std::set<std::string> needed;
  for (const EntryId id : find_quantization_scales(input_)) {
    const std::string_view key = input_[id].segment.text;
    const std::size_t name_size = last_part(key).size();
    std::string selector = name_size == key.size() ? "**/" : "**/*";
    append_segment(selector, Segment::name(key.substr(key.size() - std::min(key.size(), name_size + 1))));
    const DType own = graph_.tensor(input_[id].node).dtype;
    DType& dtype = kept.try_emplace(selector, own).first->second;
    dtype = common_float(dtype, own);
    const auto target = targets.find(input_[id].node);
    if (target == targets.end() || wishes_[id].is_named ||
        common_float(own, target->second) == target->second)
      continue;
    paths.push_back(input_.path(id));
    needed.insert(std::move(selector));
  }
  if (paths.empty()) return;
  std::string options;
  for (const std::string& selector : needed)
    options += " --cast " + shell_quoted(text("{}={}", selector, to_string(kept.at(selector))));
  report.warnings.push_back(
      text("The cast rounds {}, on which whole blocks of weights depend: {}. To keep {} exact, add{}",
           counted(paths.size(), "quantization scale"), listed(paths, 3), paths.size() == 1 ? "it" : "them",
           options));
}

}  // namespace ferry::detail
