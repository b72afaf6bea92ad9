#include "ops/edit.h"

#include <optional>

#include "graph/values.h"
#include "ops/cast.h"
#include "ops/compact.h"
#include "ops/move_devices.h"
#include "ops/prune.h"
#include "ops/rename.h"
#include "ops/reroot.h"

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

/// Applies keep, drop, rename and root. The root is chosen before devices are moved, so that the device map
/// does not see tensors outside it.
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
  rename_keys(document, input, edits, root, transaction, report);
  if (root) transaction.assign(document.root, make_root(document, input, *root));
  report.removed_nbytes = bytes - count_bytes(document);
}

}  // namespace

EditReport apply_edits(Document& document, const Edits& edits) {
  EditReport report;
  if (edits.cast) require_castable(*edits.cast);
  const bool reshapes =
      !edits.keep.empty() || !edits.drop.empty() || !edits.rename.empty() || edits.strip_prefix || edits.root;
  if (reshapes || edits.cast || !edits.place.empty() || !edits.map.is_identity()) {
    Transaction transaction;
    const Outline input(document);
    const Placements placements = choose_placements(input, edits, report);
    std::optional<Outline> remaining;
    if (reshapes) {
      reshape(document, input, edits, transaction, report);
      const std::size_t before = count_tensors(input);
      report.removed_tensors = before - std::min(before, count_tensors(remaining.emplace(document)));
    }
    move_devices(document, remaining ? *remaining : input, edits, placements, transaction, report);
    transaction.commit();
    if (edits.cast) cast_floats(document, remaining ? *remaining : input, *edits.cast, report);
  }
  if (edits.compact) compact_storages(document, report);
  return report;
}

}  // namespace ferry::detail
