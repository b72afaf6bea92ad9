// The engine's rules for live objects. Python's walk supplies the facts, and the engine judges them.
#include "base/dtype_table.h"
#include "base/fail.h"
#include "inventory/bookkeeping.h"
#include "inventory/strays.h"
#include "records.h"

namespace ferry::python {

/// python/tensorferry/_live/rows.py documents the fields of these two structs.
struct LiveRow {
  std::string path;
  TensorKind kind = TensorKind::dense;
  Role role = Role::unregistered;
  std::string dtype;  ///< It crosses as a name, since PyTorch may have dtypes that the engine lacks.
  std::vector<std::int64_t> shape;
  Device device;
  std::uint64_t nbytes = 0;
  std::optional<std::uint32_t> storage;
  std::uint64_t storage_nbytes = 0;
  bool saved = false;
  std::optional<ScopeId> scope;
  std::optional<std::size_t> parameter_row;
};

struct LiveScope {
  ScopeId parent = 0;
  nb::str name;  ///< It may hold lone surrogates, which do not convert to a std::string.
  bool is_average = false;
};

template <>
struct Record<LiveRow> {
  using T = LiveRow;
  static constexpr auto kClass = python_class("tensorferry._live.rows.LiveRow");
  static constexpr std::tuple kFields{
      Field{"path", &T::path},     Field{"kind", &T::kind},       Field{"role", &T::role},
      Field{"dtype", &T::dtype},   Field{"shape", &T::shape},     Field{"device", &T::device},
      Field{"nbytes", &T::nbytes}, Field{"storage", &T::storage}, Field{"storage_nbytes", &T::storage_nbytes},
      Field{"saved", &T::saved},   Field{"scope", &T::scope},     Field{"parameter_row", &T::parameter_row}};
};

template <>
struct Record<LiveScope> {
  using T = LiveScope;
  static constexpr auto kClass = python_class("tensorferry._live.rows.LiveScope");
  static constexpr std::tuple kFields{Field{"parent", &T::parent}, Field{"name", &T::name},
                                      Field{"is_average", &T::is_average}};
};

namespace {

DType dtype_of(const LiveRow& row) {
  if (const std::optional<DType> dtype = find_dtype(&DTypeFacts::name, row.dtype)) return *dtype;
  fail(ErrorKind::unsupported, text("{} is unknown to tensorferry.", escaped(row.dtype)),
       "If a newer PyTorch has added it, update tensorferry.");
}

Inventory live_inventory(std::vector<LiveRow> rows, const std::vector<LiveScope>& scopes) {
  ScopeTree tree;
  for (const LiveScope& scope : scopes) {
    // A module that no other module encloses is a model of its own.
    scope.parent == 0 || scope.is_average ? tree.add(scope.parent, true)
                                          : tree.add_live_submodule(scope.parent, to_bytes(scope.name));
  }
  Inventory inventory;
  inventory.tensors.reserve(rows.size());
  for (LiveRow& row : rows) {
    tree.of_row.push_back(row.scope.value_or(kNoScope));
    if (row.parameter_row) tree.companions.emplace_back(inventory.tensors.size(), *row.parameter_row);
    inventory.tensors.push_back({.path = std::move(row.path),
                                 .kind = row.kind,
                                 .role = row.role,
                                 .dtype = dtype_of(row),
                                 .shape = std::move(row.shape),
                                 .device = std::move(row.device),
                                 .nbytes = row.nbytes,
                                 .storage = row.storage,
                                 .storage_nbytes = row.storage_nbytes,
                                 .belongs_on = std::nullopt,
                                 .saved = row.saved});
  }
  mark_strays(inventory.tensors, tree);
  for (TensorRow& row : inventory.tensors) {  // PyTorch refuses RNG state that is on a device.
    if (row.role == Role::bookkeeping && row.device.is_accelerator()) row.belongs_on = Device();
  }
  return inventory;
}

/// What a move does with a live tensor.
enum class Treatment : std::uint8_t { follows_weights, keeps_dtype, stays_on_host };

Treatment treatment_of(Holder holder, const nb::str& name, std::uint64_t elements, std::size_t dimensions,
                       bool is_uint8, bool on_cpu, bool fused, bool capturable) {
  const std::string key = to_bytes(name);
  const TensorFacts tensor{.holder = holder,
                           .key = key,
                           .field = key,
                           .elements = elements,
                           .dimensions = dimensions,
                           .is_uint8 = is_uint8,
                           .on_cpu = on_cpu,
                           .fused = fused,
                           .capturable = capturable};
  if (stays_on_host(tensor)) return Treatment::stays_on_host;
  return keeps_dtype(tensor) ? Treatment::keeps_dtype : Treatment::follows_weights;
}

}  // namespace

void bind_live_inventory(nb::module_& module) {
  module.def("live_inventory", live_inventory, nb::arg("rows"), nb::arg("scopes"));

  nb::enum_<Holder>(module, "Holder")
      .value("OTHER", Holder::other)
      .value("MODULE", Holder::module)
      .value("OPTIMIZER_STATE", Holder::optimizer_state)
      .value("OPTIMIZER_SETTINGS", Holder::optimizer_settings)
      .value("SCHEDULER", Holder::scheduler)
      .value("HOST_DATA", Holder::host_data);
  nb::enum_<Treatment>(module, "Treatment")
      .value("FOLLOWS_WEIGHTS", Treatment::follows_weights)
      .value("KEEPS_DTYPE", Treatment::keeps_dtype)
      .value("STAYS_ON_HOST", Treatment::stays_on_host);
  module.def("treatment_of", treatment_of, nb::arg("holder"), nb::arg("name"), nb::arg("elements"),
             nb::arg("dimensions"), nb::arg("is_uint8"), nb::arg("on_cpu"), nb::arg("fused"),
             nb::arg("capturable"));
}

}  // namespace ferry::python
