// The inventory's rows and its renderings.
#include "tensorferry/inventory.h"

#include "bindings.h"

namespace ferry::python {
namespace {

/// The fields of tensorferry.TensorRow, in order.
nb::tuple fields(const TensorRow& row) {
  nb::list shape;
  for (const std::int64_t size : row.shape) shape.append(size < 0 ? nb::none() : nb::object(nb::int_(size)));
  return nb::make_tuple(row.path, to_string(row.kind), to_string(row.role), to_string(row.dtype),
                        nb::tuple(shape), to_str(row.device.str()), row.nbytes, row.storage,
                        row.belongs_on ? nb::object(to_str(row.belongs_on->str())) : nb::none(), row.saved);
}

}  // namespace

void bind_inventory(nb::module_& module) {
  nb::class_<Inventory>(module, "Inventory")
      .def_ro("format", &Inventory::format)
      .def("rows",
           [](const Inventory& inventory) {
             nb::list rows;
             for (const TensorRow& row : inventory.tensors) rows.append(fields(row));
             return rows;
           })
      .def("to_text", [](const Inventory& inventory) { return to_text(inventory); })
      .def("to_json", [](const Inventory& inventory) { return to_json(inventory); });
}

}  // namespace ferry::python
