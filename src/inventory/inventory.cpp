#include "inventory/inventory.h"

#include <utility>

#include "graph/selection.h"
#include "graph/values.h"
#include "inventory/other_data.h"
#include "inventory/roles.h"
#include "inventory/strays.h"

namespace ferry::detail {
namespace {

TensorRow describe(const Outline& outline, EntryId id) {
  const Document& document = outline.document();
  const NodeId node = outline[id].node;
  TensorRow row;
  row.path = outline.path(id);
  row.device = device_of(document, node);
  row.nbytes = value_bytes(document, node);
  for (const StorageId storage : storages_of(document.graph, node)) {
    if (!row.storage) row.storage = storage;
    row.storage_nbytes += document.storages[storage].blob.size();
  }
  if (document.graph.is(node, Kind::storage)) {
    row.kind = TensorKind::storage;
    row.dtype = document.graph.storage(node).dtype.value_or(DType::uint8);
    row.shape = {static_cast<std::int64_t>(row.nbytes / item_size(row.dtype))};
  } else {
    const Tensor& tensor = document.graph.tensor(node);
    row.kind = tensor.kind;
    row.dtype = tensor.dtype;
    row.shape.assign(tensor.shape.begin(), tensor.shape.end());
  }
  return row;
}

}  // namespace

Listing list_tensors(const Outline& outline) {
  Listing listing;
  for (EntryId id = 0; id < outline.size(); ++id) {
    if (outline.is_tensor(id)) listing.entries.push_back(id);
  }
  listing.rows.reserve(listing.entries.size());
  for (const EntryId id : listing.entries) listing.rows.push_back(describe(outline, id));
  const ScopeTree scopes = infer_roles(outline, listing.entries, listing.rows);
  // The files of a folder are loaded one by one, so the devices of one say nothing about another.
  if (outline.document().origin.members.empty()) mark_strays(listing.rows, scopes);
  return listing;
}

Inventory make_inventory(const Document& document, std::span<const std::string> selectors,
                         std::vector<NodeId>* nodes) {
  const Outline outline(document, {.selectors = {selectors.begin(), selectors.end()}});
  Listing listing = list_tensors(outline);
  const std::vector<bool> selected = select_subtrees(outline, selectors);
  std::size_t kept = 0;
  for (std::size_t row = 0; row < listing.rows.size(); ++row) {
    if (!selectors.empty() && !selected[listing.entries[row]]) continue;
    if (nodes != nullptr) nodes->push_back(outline[listing.entries[row]].node);
    if (kept++ != row) listing.rows[kept - 1] = std::move(listing.rows[row]);
  }
  listing.rows.resize(kept);
  return {std::string(to_string(document.format)), std::move(listing.rows),
          survey_other_data(document, selectors).holders};
}

}  // namespace ferry::detail
