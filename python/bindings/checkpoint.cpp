// Binds the members of ferry::Checkpoint.
#include "callbacks.h"
#include "formats/formats.h"
#include "reports.h"
#include "urls.h"

namespace ferry::python {
namespace {

EditReport edit(PythonDocument& wrapper, Texts keep, Texts drop,
                std::vector<std::pair<std::string, Device>> place, const DeviceMap* map,
                std::optional<DType> cast, bool compact,
                std::vector<std::pair<std::string, std::string>> rename,
                std::optional<std::string> strip_prefix, std::optional<std::string> root, bool state_dict,
                std::vector<std::pair<std::string, std::string>> set, bool map_strings,
                std::vector<std::pair<std::string, DType>> cast_rules, bool untie, bool review) {
  const Edits edits{std::move(keep),
                    std::move(drop),
                    std::move(place),
                    map != nullptr ? *map : DeviceMap(),
                    cast,
                    compact,
                    std::move(rename),
                    std::move(strip_prefix),
                    std::move(root),
                    state_dict,
                    std::move(set),
                    map_strings,
                    std::move(cast_rules),
                    untie};
  return review ? wrapper.checkpoint.edit(edits)
                : CheckpointState::edit_in_passing(wrapper.checkpoint, edits);
}

/// Writes to the file `name`, which `urls` serves if it is a URL's. With `write`, it writes through that, and
/// `name` only implies the format.
SaveReport save(const PythonDocument& wrapper, const nb::bytes& name,
                const std::optional<WriteCallback>& write, std::optional<OutputFormat> format, bool durable,
                std::optional<std::uint64_t> max_shard_size, bool dry_run, bool reflink,
                const OptionalProgress& progress, nb::handle urls) {
  const UrlScope scope(python_urls(urls));
  SaveOptions options{format, durable, interruptible(progress), max_shard_size, dry_run, reflink};
  const std::filesystem::path path = as_view(name);
  const nb::gil_scoped_release released;
  if (!write) return wrapper.checkpoint.save(path, options);
  if (const OutputFormat named = default_format(wrapper.document, path);
      !format && named != default_format(wrapper.document, {}))
    options.format = named;
  return wrapper.checkpoint.save_to(callback_writer(*write), options);
}

DeviceReport save_html(const PythonDocument& wrapper, const nb::bytes& name, nb::handle urls) {
  const UrlScope scope(python_urls(urls));
  const std::filesystem::path path = as_view(name);
  const nb::gil_scoped_release released;
  return wrapper.checkpoint.save_html(path);
}

Texts restore_frozen_from(PythonDocument& wrapper, const std::vector<const PythonDocument*>& pretrained,
                          const OptionalProgress& progress) {
  std::vector<std::reference_wrapper<const Checkpoint>> sources;
  sources.reserve(pretrained.size());
  for (const PythonDocument* source : pretrained) sources.emplace_back(source->checkpoint);
  return wrapper.checkpoint.restore_frozen(sources, interruptible(progress));
}

VerifyReport verify(const PythonDocument& wrapper, const OptionalProgress& progress) {
  return wrapper.checkpoint.verify(interruptible(progress));
}

Diff diff(const PythonDocument& wrapper, const PythonDocument& other, Texts selectors, double atol,
          double rtol, const OptionalProgress& progress, std::optional<std::string> root_a,
          std::optional<std::string> root_b) {
  return wrapper.checkpoint.diff(other.checkpoint, {std::move(selectors), atol, rtol, interruptible(progress),
                                                    std::move(root_a), std::move(root_b)});
}

}  // namespace

void bind_checkpoint(nb::class_<PythonDocument>& type) {
  const nb::tuple nothing;
  type.def_prop_ro("name", [](const PythonDocument& wrapper) { return wrapper.checkpoint.name(); })
      .def_prop_ro("format", [](const PythonDocument& wrapper) { return wrapper.checkpoint.format(); })
      .def_prop_ro("is_sharded",
                   [](const PythonDocument& wrapper) { return wrapper.checkpoint.is_sharded(); })
      .def("warnings", [](const PythonDocument& wrapper) { return wrapper.checkpoint.warnings(); })
      .def("own_warnings", [](const PythonDocument& wrapper) { return wrapper.document.warnings; })
      .def("root", [](const PythonDocument& wrapper) { return wrapper.checkpoint.root(); })
      .def(
          "inventory",
          [](const PythonDocument& wrapper, const Texts& selectors) {
            return wrapper.checkpoint.inventory(selectors);
          },
          "selectors"_a = nothing, Released())
      .def(
          "devices", [](const PythonDocument& wrapper) { return wrapper.checkpoint.devices(); }, Released())
      .def(
          "device_report", [](const PythonDocument& wrapper) { return wrapper.checkpoint.device_report(); },
          Released())
      .def("edit", edit, nb::kw_only(), "keep"_a = nothing, "drop"_a = nothing, "place"_a = nothing,
           "map"_a = nb::none(), "cast"_a = nb::none(), "compact"_a = false, "rename"_a = nothing,
           "strip_prefix"_a = nb::none(), "root"_a = nb::none(), "state_dict"_a = false, "set"_a = nothing,
           "map_strings"_a = false, "cast_rules"_a = nothing, "untie"_a = false, "review"_a = false,
           Released())
      .def("save", save, "name"_a, "write"_a = nb::none(), nb::kw_only(), "format"_a = nb::none(),
           "durable"_a = true, "max_shard_size"_a = nb::none(), "dry_run"_a = false, "reflink"_a = false,
           "progress"_a = nb::none(), "urls"_a = nb::none())
      .def("save_html", save_html, "name"_a, "urls"_a = nb::none())
      .def("restore_frozen", restore_frozen_from, "pretrained"_a, "progress"_a = nb::none(), Released())
      .def("verify", verify, "progress"_a = nb::none(), Released())
      .def("diff", diff, "other"_a, "selectors"_a, "atol"_a, "rtol"_a, "progress"_a = nb::none(),
           "root_a"_a = nb::none(), "root_b"_a = nb::none(), Released());
}

}  // namespace ferry::python
