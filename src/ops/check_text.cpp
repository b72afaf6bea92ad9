// Renders a CheckReport as text and as JSON.
#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "base/unexamined.h"
#include "tensorferry/check.h"

namespace ferry {
namespace detail {
namespace {

struct RuleWords {
  std::string_view name;
  std::string_view label;   ///< A failing file's row shows this.
  std::string_view advice;  ///< This follows the files if any of them breaks the rule.
};

constexpr auto kRuleWords = std::to_array<RuleWords>({
    {"readable", "unreadable", ""},
    {"checksums", "damaged", "Copy or download a damaged file again, or restore it from a backup."},
    {"only", "device", "`ferry edit FILE --to DEVICE -o OUT` moves a file to another device."},
    {"no_strays", "stray", "`ferry devices FILE` gives the command that puts the strays with their weights."},
    {"finite", "not finite", "`--ignore SELECTOR` exempts values that are meant to be so, such as a mask."},
    {"weights_only", "weights_only",
     "`ferry edit FILE -o OUT` writes today's torch format. With it, `--drop PATH` leaves a value out, and "
     "`--state-dict` takes only the weights of a whole module or a program."},
});

const RuleWords& words_for(CheckRule rule) { return kRuleWords.at(static_cast<std::size_t>(rule)); }

/// The text names this many paths for each rule and file.
constexpr std::size_t kPathsPerRule = 5;

std::string result_of(const CheckReport::File& file) {
  std::vector<std::string> labels;
  for (const CheckReport::Violation& violation : file.violations) {
    if (labels.empty() || labels.back() != words_for(violation.rule).label)
      labels.emplace_back(words_for(violation.rule).label);
  }
  if (!labels.empty()) return "FAILED: " + listed(labels);
  return text("ok{}{}", file.has_checksums ? "" : ", no checksums",
              file.unexamined.empty() ? "" : ", not all examined");
}

std::string file_table(const CheckReport& report, bool colour) {
  using Align = Table::Align;
  Table table({Align::left, Align::right, Align::right, Align::left, Align::left});
  for (const char* heading : {"FILE", "TENSORS", "SIZE", "DEVICES", "RESULT"})
    table.add(heading, Style::bold);
  for (const CheckReport::File& file : report.files) {
    std::string devices;
    for (const Device& device : std::span(file.devices).first(std::min<std::size_t>(file.devices.size(), 3)))
      devices += text("{}{}", devices.empty() ? "" : " ", shortened(escaped(device.str()), 24));
    if (file.devices.size() > 3) devices += text(" +{}", file.devices.size() - 3);
    const bool was_read = !file.format.empty();
    table.add(file.name)
        .add(was_read ? grouped(file.tensors) : "")
        .add(was_read ? human_size(file.nbytes) : "");
    table.add(devices).add(result_of(file), file.violations.empty() ? Style::good : Style::bad);
  }
  return table.render(colour);
}

std::string file_details(const CheckReport::File& file, bool colour) {
  if (file.format.empty())
    return file.violations.empty() ? "" : text("\n{}\n", file.violations.front().cause);
  if (file.violations.empty() && file.unexamined.empty()) return {};
  Table table({Table::Align::left, Table::Align::left});
  std::map<CheckRule, std::size_t> counts;
  for (const CheckReport::Violation& violation : file.violations) {
    // Each class that stands in the way is named, however many there are.
    if (violation.rule == CheckRule::weights_only || ++counts[violation.rule] <= kPathsPerRule)
      table.add(violation.path.empty() ? "(the file)" : violation.path).add(violation.cause);
  }
  std::string out = text("\n{}:\n{}", styled(file.name, Style::bold, colour), table.render(colour, 2));
  for (const auto& [rule, count] : counts) {
    if (count > kPathsPerRule)
      out += text("  and {} more ({}), listed by --json\n", grouped(count - kPathsPerRule),
                  words_for(rule).label);
  }
  for (const std::string& part : file.unexamined) out += wrapped(text("  Not examined: {}.", part), 4) + '\n';
  return out;
}

}  // namespace
}  // namespace detail

std::string_view to_string(CheckRule rule) { return detail::words_for(rule).name; }

bool CheckReport::passed() const {
  return std::ranges::all_of(files, [](const File& file) { return file.violations.empty(); });
}

std::string to_text(const CheckReport& report, bool colour) {
  using namespace detail;
  std::string out = file_table(report, colour);
  std::set<CheckRule> broken;
  std::size_t failed = 0;
  for (const CheckReport::File& file : report.files) {
    out += file_details(file, colour);
    failed += file.violations.empty() ? 0U : 1U;
    for (const CheckReport::Violation& violation : file.violations) broken.insert(violation.rule);
  }
  out += '\n' + unexamined_line(report.unexamined);
  for (const CheckRule rule : broken) {
    if (!words_for(rule).advice.empty()) out += wrapped(words_for(rule).advice) + '\n';
  }
  const std::string files = counted(report.files.size(), "file");
  return out +
         (failed == 0 ? styled(text("{} passed.", files), Style::good, colour)
                      : styled(text("{} of {} failed.", grouped(failed), files), Style::bad, colour)) +
         '\n';
}

std::string to_json(const CheckReport& report) {
  detail::JsonWriter json;
  json.begin_object().key("passed").boolean(report.passed()).key("files").begin_array();
  for (const CheckReport::File& file : report.files) {
    json.begin_object().field("name", file.name).key("passed").boolean(file.violations.empty()).key("format");
    file.format.empty() ? json.null() : json.value(file.format);
    json.field("tensors", file.tensors).field("nbytes", file.nbytes).key("devices").begin_array();
    for (const Device& device : file.devices) json.value(device.str());
    json.end_array().key("has_checksums").boolean(file.has_checksums).key("violations").begin_array();
    for (const CheckReport::Violation& violation : file.violations) {
      json.begin_object().field("rule", to_string(violation.rule)).key("path");
      violation.path.empty() ? json.null() : json.value(violation.path);
      json.field("cause", violation.cause).end_object();
    }
    json.end_array().strings("classes", file.classes).strings("unexamined", file.unexamined).end_object();
  }
  return json.end_array().strings("unexamined", report.unexamined).end_object().finish();
}

}  // namespace ferry
