// Binds the inventory's rows and its renderings.
#include "tensorferry/inventory.h"

#include "records.h"

namespace ferry::python {

template <>
struct Record<Statistics> {
  using T = Statistics;
  static constexpr auto kClass = python_class("tensorferry._inventory.Statistics");
  static constexpr std::tuple kFields{Field{"min", &T::min}, Field{"max", &T::max}, Field{"mean", &T::mean},
                                      Field{"nans", &T::nans}, Field{"infinities", &T::infinities}};
};

template <>
struct Record<TensorRow> {
  using T = TensorRow;
  static constexpr auto kClass = python_class("tensorferry._inventory.TensorRow");
  static constexpr std::tuple kFields{Field{"path", &T::path},
                                      Field{"kind", &T::kind},
                                      Field{"role", &T::role},
                                      Field{"dtype", &T::dtype},
                                      Field{"shape", shape_tuple<T>},
                                      Field{"device", &T::device},
                                      Field{"nbytes", &T::nbytes},
                                      Field{"storage", &T::storage},
                                      Field{"belongs_on", &T::belongs_on},
                                      Field{"saved", &T::saved},
                                      Field{"statistics", &T::statistics}};
};

void bind_inventory(nb::module_& module) {
  nb::class_<Inventory>(module, "Inventory")
      .def_ro("format", &Inventory::format)
      .def_ro("tensors", &Inventory::tensors)
      .def("to_html", [](const Inventory& inventory) { return to_html(inventory); })
      .def_ro("other_data", &Inventory::other_data)
      .def(
          "render",
          [](const Inventory& inventory, bool as_json, bool fold, bool by_size,
             std::optional<std::size_t> depth, bool by_dtype, std::size_t width) {
            const ListOptions options{fold, by_size, depth, by_dtype, width};
            return as_json ? to_json(inventory, options) : to_text(inventory, options);
          },
          "as_json"_a, "fold"_a, "by_size"_a, "depth"_a, "by_dtype"_a, "width"_a);
}

}  // namespace ferry::python
