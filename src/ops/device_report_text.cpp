// Renders a DeviceReport as text and as JSON.
#include <algorithm>
#include <span>

#include "base/json_writer.h"
#include "base/table.h"
#include "base/text.h"
#include "base/unexamined.h"
#include "graph/path.h"
#include "tensorferry/device_report.h"

namespace ferry {
namespace detail {
namespace {

using Mentions = std::vector<DeviceReport::Mention>;

constexpr Table::Align kLeft = Table::Align::left;
constexpr Table::Align kRight = Table::Align::right;

/// The text fits this many lines whatever the file holds: lists get shorter until it does.
constexpr std::ptrdiff_t kScreenLines = 40;
constexpr std::size_t kMaxListLines = 12;
constexpr std::size_t kMaxPathLength = 80;

std::string device_name(const Device& device) { return shortened(escaped(device.str()), 24); }
std::string short_path(std::string_view path) { return shortened(path, kMaxPathLength); }

/// Renders the findings with at most `max_lines` lines in each list.
class ReportRenderer {
 public:
  ReportRenderer(std::size_t max_lines, bool colour) : max_lines_(max_lines), colour_(colour) {}

  std::string render(const DeviceReport& report) {
    out_ = text(
        "{}: {}, {}, {}{}\n", styled(report.name, Style::bold, colour_), report.format,
        counted(report.tensors, "tensor"), human_size(report.nbytes),
        report.other_data.empty() ? "" : text(", and {} outside tensors", human_size(report.other_nbytes)));
    add_usage(report.devices);
    add_strays(report.strays);
    add_mentions(report.device_values, "stored torch.device value",
                 "an accelerator here follows --map and --to");
    add_mentions(report.device_strings, "device string", "text follows a move only with --map-strings");
    add_small_views(report.small_views);
    add_list(report.other_data, "large value", "outside tensors; `ferry show` describes it",
             [](const OtherData& data) { return human_size(data.nbytes); });
    add_advice(report);
    return std::move(out_);
  }

 private:
  /// Returns how many of `count` items get a line, if a line that counts the rest must fit too.
  [[nodiscard]] std::size_t shown(std::size_t count) const {
    return count <= max_lines_ ? count : max_lines_ - 1;
  }

  void add_usage(const std::vector<DeviceReport::Usage>& devices) {
    if (devices.empty()) return;
    Table table({kLeft, kLeft, kRight, kRight});
    for (const char* heading : {"DEVICE", "SECTION", "TENSORS", "SIZE"}) table.add(heading, Style::bold);
    // Many devices leave no room for their sections.
    const std::size_t room = std::max<std::size_t>(1, 2 * max_lines_ / devices.size());
    const std::size_t count = devices.size() <= 2 * max_lines_ ? devices.size() : 2 * max_lines_ - 1;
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
    add_tally(table.add(sections.size() == 1 ? section_name(sections[0]) : "(all)"), usage);
    if (sections.size() == 1 || room < 3) return;
    const std::size_t lines = std::min(room - 1, max_lines_);
    const std::size_t count = sections.size() <= lines ? sections.size() : lines - 1;
    for (const auto& section : sections.first(count))
      add_tally(table.add("").add(section_name(section)), section);
    if (count < sections.size()) {
      add_tally(table.add("").add(text("({})", counted(sections.size() - count, "other"))),
                sum(sections.subspan(count)));
    }
  }

  static std::string section_name(const DeviceReport::Section& section) {
    return section.path == kRootPath ? "(top level)" : shortened(section.path, 40);
  }

  template <typename Row>
  static DeviceReport::Section sum(std::span<const Row> items) {
    DeviceReport::Section total;
    for (const Row& item : items) total = {{}, total.tensors + item.tensors, total.nbytes + item.nbytes};
    return total;
  }

  static void add_tally(Table& table, const auto& tally) {
    table.add(grouped(tally.tensors)).add(human_size(tally.nbytes));
  }

  template <typename Row, typename Describe>
  void add_list(const std::vector<Row>& items, std::string_view noun, std::string_view remark,
                Describe describe) {
    if (items.empty()) return;
    Table table({kLeft, kLeft});
    const std::size_t count = shown(items.size());
    for (const Row& item : std::span(items).first(count))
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

  void add_all_clear(const DeviceReport& report) {
    if (std::ranges::any_of(report.device_strings, &Device::is_accelerator, &DeviceReport::Mention::device)) {
      out_ +=
          "No strays, and no tensor is on a GPU. Code that reads its device strings may still ask for one.\n";
    } else if (!report.unexamined.empty() || !report.partial.empty()) {
      out_ += "In what was examined there are no strays, and no tensor is on a GPU.\n";
    } else if (!report.other_data.empty()) {
      out_ += "No strays, and its tensors need no GPU. `ferry edit --drop PATH` leaves a large value out.\n";
    } else {
      out_ += styled("Nothing to fix", Style::good, colour_) + ": no strays, and its tensors need no GPU.\n";
    }
  }

  void add_advice(const DeviceReport& report) {
    out_ += '\n';
    if (!report.partial.empty()) out_ += rank_part_clause("This", report.partial) + ".\n";
    out_ += unexamined_line(report.unexamined);
    if (report.fixes.empty() && report.obstacle.empty()) return add_all_clear(report);
    if (report.strays.empty()) out_ += styled("No strays.", Style::good, colour_) + '\n';
    if (!report.obstacle.empty()) out_ += report.obstacle + '\n';
    // One file has at most three fixes, but a folder has some for each of its files.
    const std::size_t count = std::min(report.fixes.size(), std::max<std::size_t>(max_lines_, 3));
    for (const DeviceReport::Fix& fix : std::span(report.fixes).first(count))
      out_ += text("{}:\n  {}\n", fix.purpose, styled(fix.command, Style::bold, colour_));
    if (count < report.fixes.size())
      out_ += text("and {} more, listed by --json\n", grouped(report.fixes.size() - count));
  }

  std::size_t max_lines_;
  bool colour_;
  std::string out_;
};

/// Writes an array of objects, whose fields `write` writes.
template <typename Row, typename Write>
void write_list(JsonWriter& json, std::string_view name, const std::vector<Row>& items, Write write) {
  json.key(name).begin_array();
  for (const Row& item : items) {
    json.begin_object();
    write(item);
    json.end_object();
  }
  json.end_array();
}

}  // namespace
}  // namespace detail

std::string to_text(const DeviceReport& report, bool colour) {
  for (std::size_t max_lines = detail::kMaxListLines;; --max_lines) {
    std::string out = detail::ReportRenderer(max_lines, colour).render(report);
    if (max_lines == 2 || std::ranges::count(out, '\n') <= detail::kScreenLines) return out;
  }
}

std::string to_json(const DeviceReport& report) {
  detail::JsonWriter json;
  const auto write_tally = [&](const auto& t) { json.field("tensors", t.tensors).field("nbytes", t.nbytes); };
  const auto write_place = [&](const auto& item) {
    json.field("path", item.path).field("device", item.device.str());
  };
  json.begin_object().field("format", report.format);
  detail::write_list(json, "devices", report.devices, [&](const DeviceReport::Usage& usage) {
    json.field("device", usage.device.str());
    write_tally(usage);
    detail::write_list(json, "sections", usage.sections, [&](const DeviceReport::Section& section) {
      json.field("path", section.path);
      write_tally(section);
    });
  });
  detail::write_list(json, "strays", report.strays, [&](const DeviceReport::Stray& stray) {
    write_place(stray);
    json.field("belongs_on", stray.belongs_on.str());
  });
  detail::write_list(json, "device_values", report.device_values, write_place);
  detail::write_list(json, "device_strings", report.device_strings, write_place);
  detail::write_list(json, "small_views", report.small_views, [&](const DeviceReport::SmallView& view) {
    json.field("path", view.path).field("nbytes", view.nbytes).field("storage_nbytes", view.storage_nbytes);
  });
  detail::write_list(json, "fixes", report.fixes, [&](const DeviceReport::Fix& fix) {
    json.field("purpose", fix.purpose).field("command", fix.command);
  });
  detail::write_unexamined(json, report.unexamined);
  json.strings("partial", report.partial).field("other_nbytes", report.other_nbytes);
  detail::write_list(json, "other_data", report.other_data, [&](const OtherData& data) {
    json.field("path", data.path).field("nbytes", data.nbytes);
  });
  return json.end_object().finish();
}

}  // namespace ferry
