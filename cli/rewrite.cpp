#include "rewrite.h"

#include <algorithm>

#include "base/devices.h"
#include "base/dtype_table.h"
#include "base/fail.h"
#include "input.h"
#include "long_work.h"
#include "os/os.h"
#include "terminal.h"

namespace ferry::cli {
namespace {

using detail::counted;
using detail::escaped;
using detail::human_size;
using detail::shell_quoted;
using detail::text;

constexpr std::size_t kMaxReported = 10;

auto map_rules(const Arguments& arguments) { return assignments(arguments, "--map", "cuda:3=cuda:0"); }
auto place_rules(const Arguments& arguments) {
  return assignments(arguments, "--place", "state_dict/encoder=cpu");
}

auto rename_rules(const Arguments& arguments) {
  return assignments(arguments, "--rename", "state_dict/encoder=backbone");
}

Edits read_edits(const Arguments& arguments, std::span<const Device> present) {
  const auto device = [present](std::string_view typed) { return detail::parse_device(typed, present); };
  Edits edits{.keep = arguments.values("--keep"),
              .drop = arguments.values("--drop"),
              .compact = arguments.has("--compact"),
              .rename = rename_rules(arguments),
              .strip_prefix = arguments.value("--strip-prefix"),
              .root = arguments.value("--root"),
              .state_dict = arguments.has("--state-dict")};
  if (const std::optional<std::string> dtype = arguments.value("--cast"))
    edits.cast = detail::parse_dtype(*dtype);
  for (const auto& [selector, to] : place_rules(arguments)) edits.place.emplace_back(selector, device(to));
  DeviceMap::Pairs pairs;
  for (const auto& [from, to] : map_rules(arguments)) pairs.emplace_back(device(from), device(to));
  const std::optional<std::string> all = arguments.value("--to");
  edits.map = all ? DeviceMap(device(*all)) : DeviceMap(std::move(pairs));
  return edits;
}

/// Returns a line for each of the first few items, and one that counts the rest.
template <typename Item, typename Describe>
std::string some_lines(const std::vector<Item>& items, Describe describe) {
  std::string out;
  for (std::size_t i = 0; i < std::min(items.size(), kMaxReported); ++i)
    out += text("  {}\n", describe(items[i]));
  if (items.size() > kMaxReported) out += text("  and {}\n", counted(items.size() - kMaxReported, "other"));
  return out;
}

/// Carries out `--restore-frozen`, and returns the number of weights that it put back.
std::size_t restore_frozen_weights(Checkpoint& checkpoint, const Arguments& arguments) {
  std::vector<Checkpoint> pretrained;
  for (const std::string& file : arguments.values("--restore-frozen"))
    pretrained.push_back(open_for_reading(file));
  if (pretrained.empty()) return 0;
  std::size_t count = 0;
  run_long_work("Hashing", [&](const Progress& progress) {
    count = checkpoint.restore_frozen({pretrained.begin(), pretrained.end()}, progress).size();
  });
  return count;
}

std::string describe_changes(const Edits& edits, const EditReport& report, std::size_t restored) {
  std::string out;
  if (restored > 0) out += text("Restored {}, checked by fingerprint.\n", counted(restored, "frozen weight"));
  if (!report.removed.empty() || report.removed_tensors > 0) {
    out += text("Left out {} ({}){}\n", counted(report.removed_tensors, "tensor"),
                human_size(report.removed_nbytes), report.removed.empty() ? "." : ", by removing:");
    out += some_lines(report.removed, [](const std::string& path) { return path; });
  }
  for (const EditReport::Move& move : report.moves) {
    out += text("Moved {} ({}) from {} to {}.\n", counted(move.tensors, "tensor"), human_size(move.nbytes),
                escaped(move.from.str()), escaped(move.to.str()));
  }
  if (!report.device_values.empty()) {
    out += text("Changed {}:\n", counted(report.device_values.size(), "stored torch.device value"));
    out += some_lines(report.device_values, [](const EditReport::DeviceValue& value) {
      return text("{} from {} to {}", value.path, escaped(value.from.str()), escaped(value.to.str()));
    });
  }
  if (report.cast_tensors > 0)
    out += text("Cast {} to {}.\n", counted(report.cast_tensors, "tensor"), to_string(edits.cast.value()));
  if (report.compacted_storages > 0) {
    out += text("Compacted {}, saving {}.\n", counted(report.compacted_storages, "storage"),
                human_size(report.compacted_nbytes));
  }
  if (report.renamed_keys > 0) out += text("Renamed {}.\n", counted(report.renamed_keys, "key"));
  if (edits.root) out += text("Made {} the root.\n", escaped(*edits.root));
  if (edits.state_dict) out += "Took the state dict.\n";
  return out.empty() ? "No tensor or value changed.\n" : out;
}

std::string describe_output(const Checkpoint& input, const Edits& edits, const SaveReport& saved,
                            bool dry_run) {
  const bool is_program = !edits.state_dict && (input.format() == "torchscript" || input.format() == "pt2");
  const std::string_view format = is_program                            ? input.format()
                                  : saved.format == OutputFormat::torch ? "torch-zip"
                                                                        : to_string(saved.format);
  const std::string name = saved.path.empty() ? "the output" : escaped(saved.path.string());
  const std::string facts =
      saved.is_archive ? text("an archive like the input, {}", human_size(saved.nbytes))
                       : text("{}{}, {}{}", saved.shards == 0 ? "" : counted(saved.shards, "shard") + " of ",
                              format, human_size(saved.nbytes),
                              format == input.format() ? "" : text("; the input is {}", input.format()));
  return dry_run ? text("Dry run: wrote nothing. It would write {} ({}).\n", name, facts)
                 : text("Wrote {} ({}).\n", name, facts);
}

void print_warnings(const std::vector<std::string>& warnings) {
  for (const std::string& warning : warnings) print_warning(warning);
}

}  // namespace

std::vector<std::pair<std::string, std::string>> assignments(const Arguments& arguments,
                                                             std::string_view option,
                                                             std::string_view example,
                                                             std::string_view complaint) {
  std::vector<std::pair<std::string, std::string>> found;
  for (const std::string& rule : arguments.values(option)) {
    const std::size_t split = detail::find_assignment(rule);
    if (split == 0 || split >= rule.size() - 1) {
      detail::fail(ErrorKind::argument, text("{} {} {}.", option, shell_quoted(rule), complaint),
                   text("For example: {} {}", option, example));
    }
    found.emplace_back(rule.substr(0, split), rule.substr(split + 1));
  }
  return found;
}

std::optional<OutputFormat> chosen_format(std::string_view command, const Arguments& arguments) {
  const std::optional<std::string> typed = arguments.value(kFormatOption.name);
  if (!typed) return std::nullopt;
  for (const OutputFormat format :
       {OutputFormat::torch, OutputFormat::safetensors, OutputFormat::pickle, OutputFormat::joblib}) {
    if (to_string(format) == detail::lowercase(*typed)) return format;
  }
  fail_usage(command, text("'{}' is not an output format.", escaped(*typed)),
             "Choose torch, safetensors, pickle or joblib.");
}

std::vector<Option> with_edit_options(std::vector<Option> own) {
  own.insert(own.end(), {
                            {"--restore-frozen", "FILE", "Put frozen weights back from this file.", true},
                            {"--keep", "SELECTOR", "Remove all but this.", true},
                            {"--drop", "SELECTOR", "Remove this.", true},
                            {"--to", "DEV", "Move every tensor to DEV."},
                            {"--map", "FROM=TO", "Move what is on FROM to TO.", true},
                            {"--place", "SELECTOR=DEV", "Move this to DEV, whatever the map says.", true},
                            {"--cast", "DTYPE", "Cast floats, as to bfloat16."},
                            {"--compact", "", "Cut storages down to what their views use."},
                            {"--rename", "SELECTOR=NEW", "Rename this key or dotted prefix.", true},
                            {"--strip-prefix", "PREFIX", "Cut this from keys, such as `module.`."},
                            {"--root", "PATH", "Make this the whole checkpoint."},
                            {"--state-dict", "", "Take a program's or module's state_dict()."},
                        });
  return own;
}

void check_edit_options(std::string_view command, const Arguments& arguments) {
  if (!map_rules(arguments).empty() && arguments.has("--to")) {
    fail_usage(command, "--to and --map cannot be used together.",
               "--to moves every tensor. To make exceptions, add --place SELECTOR=DEV.");
  }
  static_cast<void>(place_rules(arguments));
  static_cast<void>(rename_rules(arguments));
}

void rewrite(Checkpoint& checkpoint, const Arguments& arguments,
             const std::optional<std::filesystem::path>& out, SaveOptions options) {
  const std::vector<std::string> input_warnings = checkpoint.warnings();
  const Edits edits = read_edits(arguments, checkpoint.devices());
  const std::size_t restored = restore_frozen_weights(checkpoint, arguments);
  const EditReport report = checkpoint.edit(edits);
  print_warnings(report.warnings);

  // With `-o /dev/stdout` the report must not end up inside the checkpoint.
  const bool output_is_taken = out && detail::os::is_standard_output(*out);
  SaveReport saved;
  run_long_work("Writing", [&](const Progress& progress) {
    options.progress = progress;
    saved = out ? checkpoint.save(*out, options) : checkpoint.save_to([](auto /*never called*/) {}, options);
  });
  print_warnings(input_warnings);
  print_warnings(saved.warnings);
  const std::string summary =
      describe_changes(edits, report, restored) + describe_output(checkpoint, edits, saved, options.dry_run);
  output_is_taken ? print_message(summary) : print_result(summary);
}

}  // namespace ferry::cli
