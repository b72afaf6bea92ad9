// ferry devices
#include <algorithm>

#include "base/json_writer.h"
#include "base/table.h"
#include "base/text.h"
#include "command.h"
#include "fixes.h"
#include "formats/formats.h"
#include "input.h"
#include "terminal.h"

namespace ferry::cli {
namespace {

using detail::counted;
using detail::DeviceReport;
using detail::human_size;
using detail::JsonWriter;
using detail::Style;
using detail::styled;
using detail::Table;
using detail::text;
using Mentions = std::vector<DeviceReport::Mention>;

constexpr Table::Align kLeft = Table::Align::left;
constexpr Table::Align kRight = Table::Align::right;

/// The text fits this many lines whatever the file holds: lists get shorter until it does.
constexpr std::ptrdiff_t kScreenLines = 40;
constexpr std::size_t kLongestList = 12;
constexpr std::size_t kLongestPath = 80;

struct Advice {
  std::vector<Fix> fixes;
  std::string obstacle;  ///< Why the file cannot be rewritten, if it would need to be.
};

Advice advise(const std::string& file, const detail::Document& document, const DeviceReport& report) {
  Advice advice{suggest_fixes(file, report), {}};
  if (advice.fixes.empty()) return advice;
  try {
    static_cast<void>(detail::plan_output(document, OutputFormat::torch));
  } catch (const Error& error) {
    return {{}, error.what()};
  }
  return advice;
}

std::string device_name(const Device& device) { return detail::shortened(detail::escaped(device.str()), 24); }
std::string short_path(std::string_view path) { return detail::shortened(path, kLongestPath); }

/// "1,234".
std::string grouped(std::size_t number) {
  const std::string words = counted(number, "x");
  return words.substr(0, words.find(' '));
}

/// Renders the findings with at most `most` lines in each list.
class Screen {
 public:
  Screen(std::size_t most, bool colour) : most_(most), colour_(colour) {}

  std::string render(const detail::Document& document, const DeviceReport& report, const Advice& advice) {
    out_ = text("{}: {}, {}, {}\n", styled(document.name, Style::bold, colour_), to_string(document.format),
                counted(report.total.tensors, "tensor"), human_size(report.total.nbytes));
    add_usage(report.devices);
    add_strays(report.strays);
    add_mentions(report.device_values, "stored torch.device value",
                 "an accelerator here follows --map and --to");
    add_mentions(report.device_strings, "device string",
                 "text does not follow --map, so check the code that reads it");
    add_small_views(report.small_views);
    add_advice(report, advice);
    return std::move(out_);
  }

 private:
  /// How many of `count` items get a line, if a line that counts the rest must fit too.
  [[nodiscard]] std::size_t shown(std::size_t count) const { return count <= most_ ? count : most_ - 1; }

  void add_usage(const std::vector<DeviceReport::Usage>& devices) {
    if (devices.empty()) return;
    Table table({kLeft, kLeft, kRight, kRight});
    for (const char* heading : {"DEVICE", "SECTION", "TENSORS", "SIZE"}) table.add(heading, Style::bold);
    // Many devices leave no room for their sections.
    const std::size_t room = std::max<std::size_t>(1, 2 * most_ / devices.size());
    const std::size_t count = devices.size() <= 2 * most_ ? devices.size() : 2 * most_ - 1;
    for (const DeviceReport::Usage& usage : std::span(devices).first(count)) add_device(table, usage, room);
    if (count < devices.size()) {
      add_tally(table.add(counted(devices.size() - count, "other")).add(""),
                sum(std::span(devices).subspan(count)));
    }
    out_.append("\n").append(table.render(colour_));
  }

  void add_device(Table& table, const DeviceReport::Usage& usage, std::size_t room) const {
    const std::span sections(usage.sections);
    table.add(device_name(usage.device), usage.device.is_accelerator() ? Style::accent : Style::plain);
    add_tally(table.add(sections.size() == 1 ? section_name(sections[0]) : "(all)"), usage.tally);
    if (sections.size() == 1 || room < 3) return;
    const std::size_t lines = std::min(room - 1, most_);
    const std::size_t count = sections.size() <= lines ? sections.size() : lines - 1;
    for (const auto& section : sections.first(count))
      add_tally(table.add("").add(section_name(section)), section.tally);
    if (count < sections.size()) {
      add_tally(table.add("").add(text("({})", counted(sections.size() - count, "other"))),
                sum(sections.subspan(count)));
    }
  }

  static std::string section_name(const DeviceReport::Section& section) {
    return section.path == detail::kRootPath ? "(top level)" : detail::shortened(section.path, 40);
  }

  template <typename Item>
  static DeviceReport::Tally sum(std::span<const Item> items) {
    DeviceReport::Tally total;
    for (const Item& item : items)
      total = {total.tensors + item.tally.tensors, total.nbytes + item.tally.nbytes};
    return total;
  }

  static void add_tally(Table& table, DeviceReport::Tally tally) {
    table.add(grouped(tally.tensors)).add(human_size(tally.nbytes));
  }

  template <typename Item, typename Describe>
  void add_list(const std::vector<Item>& items, std::string_view noun, std::string_view remark,
                Describe describe) {
    if (items.empty()) return;
    Table table({kLeft, kLeft});
    const std::size_t count = shown(items.size());
    for (const Item& item : std::span(items).first(count))
      table.add(short_path(item.path)).add(describe(item));
    out_ += text("\n{} ({}):\n{}", styled(counted(items.size(), noun), Style::odd, colour_), remark,
                 table.render(colour_, 2));
    if (count < items.size())
      out_ += text("  and {} more, listed by --json\n", grouped(items.size() - count));
  }

  void add_strays(const std::vector<DeviceReport::Stray>& strays) {
    add_list(strays, "stray", "away from the weights", [](const DeviceReport::Stray& stray) {
      return text("on {}, belongs on {}", device_name(stray.device), device_name(stray.belongs_on));
    });
  }

  void add_mentions(const Mentions& mentions, std::string_view noun, std::string_view remark) {
    add_list(mentions, noun, remark, [](const DeviceReport::Mention& m) { return device_name(m.device); });
  }

  void add_small_views(const std::vector<DeviceReport::SmallView>& small_views) {
    add_list(small_views, "small view", "a view is saved with its whole storage",
             [](const DeviceReport::SmallView& view) {
               return text("uses {} of {}", human_size(view.nbytes), human_size(view.storage_nbytes));
             });
  }

  void add_advice(const DeviceReport& report, const Advice& advice) {
    out_ += '\n';
    if (advice.fixes.empty() && advice.obstacle.empty()) {
      out_ += styled("Nothing to fix", Style::good, colour_) + ": no strays, and its tensors need no GPU.\n";
      return;
    }
    if (report.strays.empty()) out_ += styled("No strays.", Style::good, colour_) + '\n';
    if (!advice.obstacle.empty()) out_ += advice.obstacle + '\n';
    for (const Fix& fix : advice.fixes) {
      out_ += text("{}:\n  {}\n", fix.purpose, styled(fix.command, Style::bold, colour_));
    }
  }

  std::size_t most_;
  bool colour_;
  std::string out_;
};

std::string devices_text(const detail::Document& document, const DeviceReport& report, const Advice& advice) {
  for (std::size_t most = kLongestList;; --most) {
    std::string out = Screen(most, use_colour()).render(document, report, advice);
    if (most == 2 || std::ranges::count(out, '\n') <= kScreenLines) return out;
  }
}

/// An array of objects, whose fields `write` writes.
template <typename Item, typename Write>
void write_list(JsonWriter& json, std::string_view name, const std::vector<Item>& items, Write write) {
  json.key(name).begin_array();
  for (const Item& item : items) {
    json.begin_object();
    write(item);
    json.end_object();
  }
  json.end_array();
}

std::string devices_json(const detail::Document& document, const DeviceReport& report, const Advice& advice) {
  JsonWriter json;
  const auto write_tally = [&](DeviceReport::Tally t) {
    json.field("tensors", t.tensors).field("nbytes", t.nbytes);
  };
  const auto write_place = [&](const auto& item) {
    json.field("path", item.path).field("device", item.device.str());
  };
  json.begin_object().field("format", to_string(document.format));
  write_list(json, "devices", report.devices, [&](const DeviceReport::Usage& usage) {
    json.field("device", usage.device.str());
    write_tally(usage.tally);
    write_list(json, "sections", usage.sections, [&](const DeviceReport::Section& section) {
      json.field("path", section.path);
      write_tally(section.tally);
    });
  });
  write_list(json, "strays", report.strays, [&](const DeviceReport::Stray& stray) {
    write_place(stray);
    json.field("belongs_on", stray.belongs_on.str());
  });
  write_list(json, "device_values", report.device_values, write_place);
  write_list(json, "device_strings", report.device_strings, write_place);
  write_list(json, "small_views", report.small_views, [&](const DeviceReport::SmallView& view) {
    json.field("path", view.path).field("nbytes", view.nbytes).field("storage_nbytes", view.storage_nbytes);
  });
  write_list(json, "fixes", advice.fixes,
             [&](const Fix& fix) { json.field("purpose", fix.purpose).field("command", fix.command); });
  return json.end_object().finish();
}

Exit run_devices(const Arguments& arguments) {
  const std::string& file = arguments.operands.front();
  const detail::Document document = open_for_reading(file);
  const DeviceReport report = detail::report_devices(document);
  const Advice advice = advise(input_path(file).string(), document, report);
  print_result((arguments.has(kJsonOption.name) ? devices_json : devices_text)(document, report, advice));
  return Exit::done;
}

}  // namespace

Command devices_command() {
  return {
      .name = "devices",
      .summary = "Show what is on which device, what is odd, and how to fix it.",
      .usage = "FILE [--json]",
      .details =
          "Counts tensors and bytes per device and section. Lists strays (tensors that are\n"
          "away from the weights they belong with), stored devices, and small views that\n"
          "drag a large storage along. Ends with `ferry edit` commands to choose from.",
      .required = {"FILE"},
      .most_operands = 1,
      .options = {kJsonOption},
      .examples = {{"What is where, and what is odd?", "ferry devices model.ckpt"},
                   {"Every stray, for a script", "ferry devices model.ckpt --json | jq -r '.strays[].path'"}},
      .run = run_devices,
  };
}

}  // namespace ferry::cli
