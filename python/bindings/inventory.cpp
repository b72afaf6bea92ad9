// Binds the inventory's rows and its renderings.
#include "tensorferry/inventory.h"

#include "records.h"

namespace ferry::python {

template <>
struct Record<TensorRow> {
  using T = TensorRow;
  static constexpr auto kClass = python_class("tensorferry._inventory.TensorRow");
  static constexpr std::tuple kFields{
      Field{"path", &T::path},     Field{"kind", &T::kind},        Field{"role", &T::role},
      Field{"dtype", &T::dtype},   Field{"shape", shape_tuple<T>}, Field{"device", &T::device},
      Field{"nbytes", &T::nbytes}, Field{"storage", &T::storage},  Field{"belongs_on", &T::belongs_on},
      Field{"saved", &T::saved}};
};

void bind_inventory(nb::module_& module) {
  nb::class_<Inventory>(module, "Inventory")
      .def_ro("format", &Inventory::format)
      .def_ro("tensors", &Inventory::tensors)
      .def("to_text", [](const Inventory& inventory) { return to_text(inventory); })
      .def("to_html", [](const Inventory& inventory) { return to_html(inventory); })
      .def("to_json", [](const Inventory& inventory) { return to_json(inventory); });
}

}  // namespace ferry::python
