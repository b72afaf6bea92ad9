// The inventory of live objects. Python's walk supplies the facts, and the engine judges and renders them.
#include "base/dtype_table.h"
#include "base/fail.h"
#include "inventory/strays.h"
#include "records.h"

namespace ferry::python {
namespace {

/// The enumerator, up to `last`, whose to_string() is `name`.
template <typename Enum>
Enum named(nb::handle name, Enum last) {
  const auto wanted = nb::cast<std::string_view>(name);
  for (int value = 0; value <= static_cast<int>(last); ++value) {
    if (to_string(static_cast<Enum>(value)) == wanted) return static_cast<Enum>(value);
  }
  fail(ErrorKind::unsupported, text("{} is unknown to tensorferry.", escaped(wanted)),
       "If a newer PyTorch has added it, update tensorferry.");
}

/// Each row is (path, role, saved, scope or None, the row whose device it has to share or None, kind, dtype,
/// shape, device, nbytes, storage or None, storage_nbytes). Each scope but the root is (parent, is a model).
Inventory live_inventory(const nb::list& rows, const std::vector<std::pair<ScopeId, bool>>& scopes) {
  Inventory inventory;
  ScopeTree tree;
  for (const auto& [parent, is_model] : scopes) tree.add(parent, is_model);
  for (const nb::handle row : rows) {
    tree.of_row.push_back(row[3].is_none() ? kNoScope : nb::cast<ScopeId>(row[3]));
    if (!row[4].is_none())
      tree.companions.emplace_back(inventory.tensors.size(), nb::cast<std::size_t>(row[4]));
    inventory.tensors.push_back({.path = nb::cast<std::string>(row[0]),
                                 .kind = named(row[5], TensorKind::storage),
                                 .role = named(row[1], Role::gradient),
                                 .dtype = named(row[6], all_dtypes().back().dtype),
                                 .shape = nb::cast<std::vector<std::int64_t>>(row[7]),
                                 .device = Device::from_tag(nb::cast<std::string_view>(row[8])),
                                 .nbytes = nb::cast<std::uint64_t>(row[9]),
                                 .storage = nb::cast<std::optional<std::uint32_t>>(row[10]),
                                 .storage_nbytes = nb::cast<std::uint64_t>(row[11]),
                                 .belongs_on = std::nullopt,
                                 .saved = nb::cast<bool>(row[2])});
  }
  mark_strays(inventory.tensors, tree);
  return inventory;
}

}  // namespace

void bind_live_inventory(nb::module_& module) { module.def("live_inventory", live_inventory); }

}  // namespace ferry::python
