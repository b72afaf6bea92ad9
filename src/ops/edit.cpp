#include "ops/edit.h"

#include <optional>

#include "base/fail.h"
#include "graph/values.h"
#include "ops/cast.h"
#include "ops/cast_choice.h"
#include "ops/compact.h"
#include "ops/device_strings.h"
#include "ops/move_devices.h"
#include "ops/program_edits.h"
#include "ops/prune.h"
#include "ops/rename.h"
#include "ops/reroot.h"
#include "ops/set_values.h"
#include "ops/state_dict.h"
#include "ops/untie.h"

namespace ferry::detail {
namespace {

std::size_t count_tensors(const Outline& outline) {
  std::size_t count = 0;
  for (EntryId id = 0; id < outline.size(); ++id) count += outline.is_tensor(id) ? 1U : 0U;
  return count;
}

std::uint64_t count_bytes(const Document& document) {
  std::uint64_t bytes = 0;
  for (const StorageId id : used_storages(document)) bytes += document.storages[id].blob.size();
  return bytes;
}

/// Applies keep, drop, rename, root and state_dict. The root is chosen before devices are moved, so that the
/// device map does not see tensors outside it.
void reshape(Document& document, const Outline& input, const Edits& edits, Transaction& transaction,
             EditReport& report) {
  const std::vector<bool> removals = choose_removals(input, edits);
  std::optional<RootChoice> root =
      edits.root ? std::optional(choose_root(input, *edits.root, removals)) : std::nullopt;
  for (EntryId id = 0; id < input.size(); id = removals[id] ? input[id].end : id + 1) {
    if (removals[id]) report.removed.push_back(input.path(id));
  }
  const std::uint64_t bytes = count_bytes(document);
  remove_entries(document, input, removals, transaction);
  const auto prefix = edits.state_dict ? std::nullopt : edits.strip_prefix;
  rename_keys(document, input, {.rename = edits.rename, .strip_prefix = prefix}, root, transaction, report);
  if (root) transaction.assign(document.root, make_root(document, input, *root));
  if (edits.state_dict) extract_state_dict(document, transaction, report);
  if (std::optional<RootChoice> none; edits.state_dict && edits.strip_prefix)
    rename_keys(document, Outline(document, {}), {.strip_prefix = edits.strip_prefix}, none, transaction,
                report);
  report.removed_nbytes = bytes - count_bytes(document);
}

bool reshapes(const Edits& edits) {
  return !edits.keep.empty() || !edits.drop.empty() || !edits.rename.empty() || edits.strip_prefix ||
         edits.root || edits.state_dict;
}

bool casts(const Edits& edits) { return edits.cast || !edits.cast_rules.empty(); }
bool moves(const Edits& edits) { return !edits.place.empty() || !edits.map.is_identity(); }

void check_edits(const Edits& edits) {
  if (edits.cast) require_castable(*edits.cast);
  for (const auto& rule : edits.cast_rules) require_castable(rule.second);
  if (edits.map_strings && !moves(edits))
    fail(ErrorKind::argument, "device strings have no move to follow.",
         "Add --to or --map (map in the API).");
}

void cast_chosen(Document& document, const CastChoice& choice, const Outline& outline, const Edits& edits,
                 EditReport& report) {
  const std::size_t parted = cast_floats(document, choice.decide(outline, report));
  if (parted == 0 || edits.cast_rules.empty()) return;
  report.warnings.push_back(text(
      "The views of {} are not all cast alike, so they no longer all share memory.{}",
      counted(parted, "storage"),
      edits.compact ? ""
                    : " To leave out the bytes that are now unused, add --compact (compact in the API)."));
}

/// Applies the edits that name paths. Nothing can fail once the devices have moved.
void edit_by_path(Document& document, const Edits& edits, EditReport& report) {
  Transaction transaction;
  const auto first_new = static_cast<NodeId>(document.graph.size());
  const std::vector<SetValue> values = set_values(document, edits, transaction, report);
  if (edits.untie) separate_tensor_objects(document, transaction);
  const Outline input(document, focus_of(edits));
  const Placements placements = choose_placements(input, edits, report);
  const std::optional<CastChoice> choice =
      casts(edits) ? std::optional(CastChoice(input, edits, report)) : std::nullopt;
  std::optional<Outline> reshaped;
  if (reshapes(edits)) {
    reshape(document, input, edits, transaction, report);
    const std::size_t before = count_tensors(input);
    report.removed_tensors = before - std::min(before, count_tensors(reshaped.emplace(document, Focus())));
    warn_of_lost_values(document, values, report);
  }
  const Outline& remaining = reshaped ? *reshaped : input;
  if (edits.untie) separate_storages(document, remaining, transaction, report);
  move_devices(document, remaining, edits, placements, first_new, transaction, report);
  if (edits.map_strings) map_device_strings(document, edits, first_new, transaction, report);
  if (choice) cast_chosen(document, *choice, remaining, edits, report);
  if (edits.untie && edits.state_dict) {
    // A submodule that has two names has brought each of its tensors under two keys.
    separate_tensor_objects(document, transaction);
    separate_storages(document, Outline(document, {}), transaction, report);
  }
  transaction.commit();
}

}  // namespace

EditReport apply_edits(Document& document, const Edits& given) {
  const std::optional<Edits> rewritten = with_metadata_drops_as_rules(given);
  const Edits& edits = rewritten ? *rewritten : given;
  check_edits(edits);
  EditReport report;
  report.root = edits.root;
  report.state_dict = edits.state_dict;
  if (reshapes(edits) || casts(edits) || moves(edits) || !edits.set.empty() || edits.untie)
    edit_by_path(document, edits, report);
  if (edits.untie) review_untying(document, report);
  if (edits.compact) compact_storages(document, report);
  judge_program_edits(document, edits, report);
  return report;
}

}  // namespace ferry::detail
