// Binds selectors and paths for walks over live objects. A step is a str, an int, or a 1-tuple for
// `<special>`.
#include "base/text.h"
#include "bindings.h"
#include "graph/selection.h"
#include "graph/selector_set.h"

namespace ferry::python {
namespace {

/// `buffer` receives the text that the segment points to.
Segment to_segment(nb::handle step, std::string& buffer) {
  if (nb::isinstance<nb::tuple>(step)) return Segment::special(buffer = to_bytes(step[0]));
  buffer = to_bytes(nb::str(step));
  return {buffer, -1, nb::isinstance<nb::str>(step) ? Segment::Type::name : Segment::Type::index};
}

/// Holds the state of a list of selectors at one point of a walk.
struct Matches {
  std::shared_ptr<const SelectorSet> selectors;
  SelectorSet::State state;
};

void bind_matches(nb::module_& module) {
  nb::class_<Matches>(module, "Matches")
      .def(
          "__init__",
          [](Matches* matches, const std::vector<std::string>& selectors) {
            const auto parsed = std::make_shared<const SelectorSet>(selectors);
            new (matches) Matches{parsed, parsed->start()};
          },
          "selectors"_a)
      .def_prop_ro("ending",
                   [](const Matches& matches) {
                     std::vector<std::string> texts;
                     for (const std::size_t index : matches.selectors->ending_at(matches.state))
                       texts.push_back((*matches.selectors)[index].text());
                     return texts;
                   })
      .def_prop_ro("can_go_on",
                   [](const Matches& matches) { return matches.selectors->can_go_on(matches.state); })
      .def(
          "step",
          [](const Matches& matches, nb::handle step) -> std::optional<Matches> {
            std::string buffer;
            SelectorSet::State state = matches.selectors->step(matches.state, to_segment(step, buffer));
            if (state.empty()) return std::nullopt;
            return Matches{matches.selectors, std::move(state)};
          },
          "step"_a);
}

}  // namespace

void bind_selectors(nb::module_& module) {
  bind_matches(module);
  module.def(
      "fail_no_match",
      [](std::string_view subject, std::string_view selector, const std::vector<std::string>& paths) {
        fail_no_match(subject, Selector(selector), paths);
      },
      "subject"_a, "selector"_a, "paths"_a,
      nb::sig("def fail_no_match(subject: str, selector: str, paths: collections.abc.Sequence[str]) -> "
              "typing.NoReturn"));

  module.def(
      "path_text",
      [](const nb::typed<nb::sequence, nb::object>& steps) {
        std::string path;
        std::string buffer;
        for (const nb::handle step : steps)
          append_segment(path += path.empty() ? "" : "/", to_segment(step, buffer));
        return path.empty() ? std::string(kRootPath) : path;
      },
      "steps"_a);
}

}  // namespace ferry::python
