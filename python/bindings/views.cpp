// Binds what `ferry show` and `ferry check` print.
#include "callbacks.h"
#include "records.h"

namespace ferry::python {
namespace {

nb::object tree_value(const TreeRow& row) {
  const auto convert = [&]<typename Value>(const Value& value) -> nb::object {
    if constexpr (std::is_same_v<Value, std::monostate>) {
      return nb::none();
    } else if constexpr (std::is_same_v<Value, std::string>) {
      return to_str(value);
    } else {
      return nb::cast(value);
    }
  };
  return std::visit(convert, row.value);
}

}  // namespace

template <>
struct Record<TreeRow> {
  using T = TreeRow;
  static constexpr auto kClass = python_class("tensorferry._tree.TreeRow");
  static constexpr std::tuple kFields{
      Field{"path", &T::path},           Field{"key", &T::key},
      Field{"level", &T::level},         Field{"kind", &T::kind},
      Field{"type_name", &T::type_name}, Field{"summary", &T::summary},
      Field{"value", tree_value},        Field{"tensors", &T::tensors},
      Field{"nbytes", &T::nbytes},       Field{"other_nbytes", &T::other_nbytes},
      Field{"omitted", &T::omitted},     Field{"same_as", &T::same_as}};
};

template <>
struct Record<CheckReport::Violation> {
  using T = CheckReport::Violation;
  static constexpr auto kClass = python_class("tensorferry._reports.Violation");
  static constexpr std::tuple kFields{Field{"rule", &T::rule}, Field{"path", &T::path},
                                      Field{"cause", &T::cause}};
};

template <>
struct Record<CheckReport::File> {
  using T = CheckReport::File;
  static constexpr auto kClass = python_class("tensorferry._reports.CheckedFile");
  static constexpr std::tuple kFields{Field{"name", &T::name},
                                      Field{"format", &T::format},
                                      Field{"tensors", &T::tensors},
                                      Field{"nbytes", &T::nbytes},
                                      Field{"devices", &T::devices},
                                      Field{"has_checksums", &T::has_checksums},
                                      Field{"violations", &T::violations},
                                      Field{"classes", &T::classes},
                                      Field{"unexamined", &T::unexamined}};
};

template <>
struct Record<CheckReport> {
  using T = CheckReport;
  static constexpr auto kClass = python_class("tensorferry._reports.CheckReport");
  static constexpr std::tuple kFields{Field{"files", &T::files}, Field{"unexamined", &T::unexamined}};
};

void bind_views(nb::module_& module, nb::class_<PythonDocument>& type) {
  nb::class_<Tree>(module, "Tree")
      .def_ro("rows", &Tree::rows)
      .def_ro("unexamined", &Tree::unexamined)
      .def("to_text", [](const Tree& tree) { return to_text(tree); })
      .def("to_json", [](const Tree& tree) { return to_json(tree); });
  module.def(
      "to_text", [](const CheckReport& report) { return to_text(report); }, "report"_a);
  module.def(
      "to_json", [](const CheckReport& report) { return to_json(report); }, "report"_a);
  module.def(
      "has_passed", [](const CheckReport& report) { return report.passed(); }, "report"_a);
  type.def(
          "tree",
          [](const PythonDocument& wrapper, Texts selectors, std::optional<std::size_t> depth, bool all) {
            return wrapper.checkpoint.tree({std::move(selectors), depth, all});
          },
          "selectors"_a, "depth"_a, "all"_a, Released())
      .def(
          "statistics",
          [](const PythonDocument& wrapper, const Texts& selectors, const OptionalProgress& progress) {
            return wrapper.checkpoint.statistics(selectors, interruptible(progress));
          },
          "selectors"_a, "progress"_a = nb::none(), Released())
      .def(
          "check",
          [](const PythonDocument& wrapper, std::vector<Device> only, bool no_strays, bool finite,
             bool weights_only, Texts ignore, const OptionalProgress& progress) {
            return wrapper.checkpoint.check({std::move(only), no_strays, finite, weights_only,
                                             std::move(ignore), interruptible(progress)});
          },
          "only"_a, "no_strays"_a, "finite"_a, "weights_only"_a, "ignore"_a, "progress"_a = nb::none(),
          Released());
}

}  // namespace ferry::python
