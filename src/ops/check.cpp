#include "ops/check.h"

#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "base/devices.h"
#include "base/dtype_table.h"
#include "base/paths.h"
#include "base/unexamined.h"
#include "formats/folders/folder_input.h"
#include "formats/formats.h"
#include "graph/program.h"
#include "graph/selection.h"
#include "graph/selector_set.h"
#include "graph/values.h"
#include "inventory/inventory.h"
#include "io/sources/layout_source.h"
#include "ops/compare_bytes.h"
#include "ops/device_report.h"
#include "ops/value_scan.h"
#include "ops/verify.h"
#include "ops/weights_only.h"

namespace ferry::detail {
namespace {

/// Returns such as "holds 2 NaNs and 1 infinity", or an empty string if both counts are 0.
std::string non_finite_clause(std::uint64_t nans, std::uint64_t infinities) {
  std::vector<std::string> counts;
  if (nans > 0) counts.push_back(counted(nans, "NaN"));
  if (infinities > 0)
    counts.push_back(text("{} infinit{}", grouped(infinities), infinities == 1 ? "y" : "ies"));
  return counts.empty() ? "" : "holds " + listed(counts);
}

bool may_hold_floats(const NumpyType& type) { return type.code.find_first_of("fcV") == 0; }

/// Returns true if the state of `node` has raw bytes beside a dtype, as that of any subclass of ndarray does.
bool is_unread_array(const Graph& graph, NodeId node) {
  if (!graph.is(node, Kind::object) || !graph.is(graph.object(node).state, Kind::tuple)) return false;
  const std::span<const NodeId> state = graph.items(graph.object(node).state);
  const auto is_data = [&](NodeId item) { return is_bytes(graph, item) || graph.is(item, Kind::old_string); };
  const auto is_float_type = [&](NodeId item) {
    const std::optional<NumpyType> type = as_numpy_type(graph, item);
    return type ? may_hold_floats(*type) : graph.is_call(item, "numpy", "dtype");
  };
  return std::ranges::any_of(state, is_float_type) && std::ranges::any_of(state, is_data);
}

/// An outline whose entries know whether the caller has exempted them.
struct Scope {
  Scope(const Document& document, Focus focus, const CheckOptions& options)
      : outline(document, (focus.selectors = options.ignore, focus)), is_exempt(outline.size()) {
    for (std::vector<EntryId>& tops : find_tops(outline, options.ignore))
      flag_subtrees(outline, std::move(tops), is_exempt);
  }

  Outline outline;
  std::vector<bool> is_exempt;
};

class Checker {
 public:
  Checker(const Document& document, const CheckOptions& options)
      : document_(document),
        graph_(document.graph),
        options_(options),
        scope_(document, options.only.empty() ? Focus() : focus_on_device_names(document), options),
        listing_(list_tensors(scope_.outline)) {}

  CheckReport::File run() && {
    describe();
    std::vector<NodeId> nodes;
    for (const EntryId id : listing_.entries) {
      if (options_.finite && !scope_.is_exempt[id]) nodes.push_back(scope_.outline[id].node);
    }
    ValueScan scan(document_, nodes, ValueScan::Goal::non_finite);
    verify(nodes.empty() ? BlobObserver() : std::bind_front(&ValueScan::observe, &scan));
    if (!options_.only.empty()) check_devices();
    if (options_.no_strays) check_strays();
    if (options_.finite) {
      scan.finish(options_.progress);
      check_tensor_values(scan);
      check_other_values();
    }
    for (const auto& [reason, paths] : passed_over_)
      file_.unexamined.push_back(text("{} ({})", listed(paths, 2), reason));
    return std::move(file_);
  }

 private:
  void violate(CheckRule rule, std::string path, std::string cause) {
    file_.violations.push_back({rule, std::move(path), std::move(cause)});
  }

  void describe() {
    file_ = {.name = document_.name,
             .format = std::string(to_string(document_.format)),
             .tensors = listing_.rows.size(),
             .devices = devices_in(document_)};
    for (const StorageId id : used_storages(document_)) file_.nbytes += document_.storages[id].blob.size();
  }

  void verify(const BlobObserver& observe) {
    VerifyReport report = verify_document(document_, options_.progress, observe);
    file_.has_checksums = report.has_checksums;
    file_.unexamined = std::move(report.unexamined);
    if (!report.partial.empty())
      file_.unexamined.push_back(
          text("the other ranks' shards of {} (it is one rank's part)", listed(report.partial, 2)));
    for (VerifyReport::Damage& damage : report.damage) {
      if (damage.paths.empty()) damage.paths.emplace_back();
      for (std::string& path : damage.paths) violate(CheckRule::checksums, std::move(path), damage.cause);
    }
  }

  [[nodiscard]] bool is_allowed(const Device& device) const {
    return std::ranges::any_of(options_.only,
                               [&](const Device& pattern) { return matches(pattern, device); });
  }

  void check_devices() {
    const Outline& outline = scope_.outline;
    for (EntryId id = 0; id < outline.size(); ++id) {
      if (scope_.is_exempt[id]) continue;
      const NodeId node = outline[id].node;
      const bool is_tensor = outline.is_tensor(id);
      if (const auto device = is_tensor ? device_of(document_, node) : as_device(graph_, node)) {
        if (is_allowed(*device)) continue;
        violate(CheckRule::only, outline.path(id),
                text("{} {}", is_tensor ? "is on" : "names", escaped(device->str())));
      } else if (const auto named = device_named_by(graph_, node, file_.devices);
                 named && !is_allowed(*named)) {
        passed_over_[text("text that names {}, which only its reader gives a meaning", escaped(named->str()))]
            .push_back(outline.path(id));
      }
      if (outline[id].slot != Entry::Slot::value) continue;
      const NodeId key = graph_.items(outline[id].container)[outline[id].position - 1];
      if (const auto device = as_device(graph_, key); device && !is_allowed(*device))
        violate(CheckRule::only, outline.path(id), text("has the key {}", escaped(device->str())));
    }
    for (const DeviceBinding& binding : bindings_in(document_)) {
      if (std::ranges::count(options_.only, binding.type.type(), &Device::type) == 0)
        violate(CheckRule::only, binding.path,
                text("is {}, and runs only on {}", binding.what, escaped(binding.type.str())));
    }
  }

  void check_strays() {
    for (std::size_t i = 0; i < listing_.rows.size(); ++i) {
      const TensorRow& row = listing_.rows[i];
      if (!row.belongs_on || scope_.is_exempt[listing_.entries[i]]) continue;
      violate(CheckRule::no_strays, row.path,
              text("is on {}, but belongs on {}", escaped(row.device.str()), escaped(row.belongs_on->str())));
    }
  }

  /// Lightning's callbacks start from an infinite best score, and keep it if they monitor nothing.
  [[nodiscard]] bool is_callback_score(const TensorRow& row, EntryId id) const {
    if (row.role != Role::bookkeeping || !row.shape.empty()) return false;
    for (; id != 0; id = scope_.outline[id].parent) {
      if (scope_.outline[id].segment.is_name("callbacks")) return true;
    }
    return false;
  }

  void check_tensor_values(const ValueScan& scan) {
    std::size_t scanned = 0;
    for (std::size_t i = 0; i < listing_.rows.size(); ++i) {
      const TensorRow& row = listing_.rows[i];
      const EntryId id = listing_.entries[i];
      if (scope_.is_exempt[id]) continue;
      const std::optional<Statistics> found = scan.result(scanned++);
      const NodeId node = scope_.outline[id].node;
      if (row.kind == TensorKind::storage && !graph_.storage(node).dtype) {
        passed_over_["bytes without a dtype"].push_back(row.path);
      } else if (!found && row.kind != TensorKind::wrapper) {
        passed_over_[row.kind == TensorKind::meta ? "on meta, with no values" : "its values cannot be read"]
            .push_back(row.path);
      } else if (found && found->nans == 0 && found->infinities > 0 && is_callback_score(row, id)) {
        passed_over_["a callback's score, which may be infinite"].push_back(row.path);
      } else if (found && found->nans + found->infinities > 0) {
        violate(CheckRule::finite, row.path, non_finite_clause(found->nans, found->infinities));
      }
    }
  }

  struct Finding {
    std::string text;
    bool is_violation = false;
  };

  /// A single number often stands for "no limit" or "no score yet", so it is only pointed out.
  [[nodiscard]] Finding judge_value(NodeId node) const {
    const auto single = [](bool is_nan) {
      return Finding{text("a plain number that is {}", is_nan ? "NaN" : "infinite")};
    };
    if (graph_.is(node, Kind::real))
      return std::isfinite(graph_.real(node)) ? Finding() : single(std::isnan(graph_.real(node)));
    const std::optional<NumpyValue> array = comparable_numpy_value(document_, node);
    if (!array)
      return is_unread_array(graph_, node) ? Finding{"a masked array or another kind that is not read"}
                                           : Finding();
    if (!may_hold_floats(array->type)) return {};
    if (!array->type.dtype) return {"a numpy dtype that PyTorch lacks"};
    const Summary found = summarize_array(document_, *array);
    if (found.nans + found.infinities == 0) return {};
    return array->is_scalar ? single(found.nans > 0)
                            : Finding{non_finite_clause(found.nans, found.infinities), true};
  }

  void check_other_values() {
    std::unordered_map<NodeId, Finding> findings;
    for (const NodeId node : reachable_nodes(document_)) {
      if (Finding finding = judge_value(node); !finding.text.empty())
        findings.emplace(node, std::move(finding));
    }
    if (findings.empty()) return;
    const Scope scope(document_, {.wants = [&](NodeId node) { return findings.contains(node); }}, options_);
    for (EntryId id = 0; id < scope.outline.size(); ++id) {
      const auto found = findings.find(scope.outline[id].node);
      if (found == findings.end() || scope.is_exempt[id]) continue;
      found->second.is_violation ? violate(CheckRule::finite, scope.outline.path(id), found->second.text)
                                 : passed_over_[found->second.text].push_back(scope.outline.path(id));
    }
  }

  const Document& document_;
  const Graph& graph_;
  const CheckOptions& options_;
  Scope scope_;
  Listing listing_;
  CheckReport::File file_;
  std::map<std::string, std::vector<std::string>> passed_over_;  ///< This has the paths for each reason.
};

}  // namespace

CheckReport::File check_document(const Document& document, const CheckOptions& options,
                                 bool as_it_would_be_saved) {
  CheckReport::File file = Checker(document, options).run();
  if (!options.weights_only) return file;
  if (!as_it_would_be_saved) {
    check_file_name(document, file);
    check_weights_only(document, file);
    return file;
  }
  check_weights_only(
      open_document(layout_source(document.name, plan_output(document, OutputFormat::torch).layout)), file);
  return file;
}

CheckReport check_path(const std::filesystem::path& path, const CheckOptions& options) {
  const SelectorSet well_formed(options.ignore);
  CheckReport report;
  const CheckpointVisitor visitor{
      .opened = [&](const Document& document) { report.files.push_back(check_document(document, options)); },
      .unreadable =
          [&](const std::string& name, const Error& error) {
            report.files.push_back({.name = name, .violations = {{CheckRule::readable, {}, error.what()}}});
          }};
  try {
    if (file_kind(path) == FileKind::folder) {
      report.unexamined = for_each_checkpoint(path, visitor);
    } else {
      visitor.opened(open_document(path));
    }
  } catch (const Error& error) {
    visitor.unreadable(escaped(path.string()), error);
  }
  return report;
}

}  // namespace ferry::detail
