#include "ops/edit.h"

#include <optional>

#include "graph/values.h"
#include "ops/cast.h"
#include "ops/compact.h"
#include "ops/move_devices.h"
#include "ops/program_edits.h"
#include "ops/prune.h"
#include "ops/rename.h"
#include "ops/reroot.h"
#include "ops/state_dict.h"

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

}  // namespace

EditReport apply_edits(Document& document, const Edits& edits) {
  EditReport report;
  if (edits.cast) require_castable(*edits.cast);
  const bool reshapes = !edits.keep.empty() || !edits.drop.empty() || !edits.rename.empty() ||
                        edits.strip_prefix || edits.root || edits.state_dict;
  if (reshapes || edits.cast || !edits.place.empty() || !edits.map.is_identity()) {
    Transaction transaction;
    const Outline input(document, focus_of(edits));
    const Placements placements = choose_placements(input, edits, report);
    std::optional<Outline> remaining;
    if (reshapes) {
      reshape(document, input, edits, transaction, report);
      const std::size_t before = count_tensors(input);
      report.removed_tensors = before - std::min(before, count_tensors(remaining.emplace(document, Focus())));
    }
    move_devices(document, remaining ? *remaining : input, edits, placements, transaction, report);
    transaction.commit();
    if (edits.cast) cast_floats(document, remaining ? *remaining : input, *edits.cast, report);
  }
  if (edits.compact) compact_storages(document, report);
  judge_program_edits(document, edits, report);
  return report;
}

}  // namespace ferry::detail
