// Renders the reports that Python hands back.
#include "reports.h"

namespace ferry::python {

nb::dict edit_arguments(const DeviceReport::Fix& fix) {
  const Edits& edits = fix.edits;
  const auto as_dict = [](const auto& pairs) {
    return nb::handle(reinterpret_cast<PyObject*>(&PyDict_Type))(pairs);
  };
  nb::dict arguments;
  if (!edits.place.empty()) arguments["place"] = as_dict(edits.place);
  if (!edits.map.is_identity())
    arguments["map"] = edits.map.pairs().empty() ? nb::cast(edits.map(Device())) : as_dict(edits.map.pairs());
  if (edits.map_strings) arguments["map_strings"] = true;
  if (edits.compact) arguments["compact"] = true;
  return arguments;
}

nb::object saved_path(const SaveReport& report) {
  if (report.path.empty()) return nb::none();
  PyObject* const path = PyUnicode_DecodeFSDefault(report.path.string().c_str());
  if (path == nullptr) throw nb::python_error();
  return nb::steal(path);
}

void bind_reports(nb::module_& module) {
  module.def(
      "to_text", [](const DeviceReport& report) { return to_text(report); }, "report"_a);
  module.def(
      "to_text", [](const Diff& report) { return to_text(report); }, "report"_a);
  module.def(
      "to_json", [](const DeviceReport& report) { return to_json(report); }, "report"_a);
  module.def(
      "to_json", [](const Diff& report) { return to_json(report); }, "report"_a);
  module.def(
      "to_text", [](const EditReport& report) { return to_text(report); }, "report"_a);
  module.def(
      "to_json", [](const EditReport& report) { return to_json(report); }, "report"_a);
  module.def(
      "to_summary_text", [](const Diff& diff) { return to_summary_text(diff); }, "diff"_a);
  module.def(
      "to_html",
      [](const DeviceReport& report, const Inventory* inventory) {
        return inventory != nullptr ? to_html(report, *inventory) : to_html(report);
      },
      "report"_a, "inventory"_a.none());
  module.def(
      "is_equal", [](const Diff& diff) { return diff.equal(); }, "diff"_a);
}

}  // namespace ferry::python
