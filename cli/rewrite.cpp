#include "rewrite.h"

#include "base/devices.h"
#include "base/dtype_table.h"
#include "base/fail.h"
#include "base/json_writer.h"
#include "input.h"
#include "long_work.h"
#include "os/os.h"
#include "terminal.h"

namespace ferry::cli {
namespace {

using detail::counted;
using detail::escaped;
using detail::human_size;
using detail::JsonWriter;
using detail::shell_quoted;
using detail::text;

auto map_rules(const Arguments& arguments) { return assignments(arguments, "--map", "cuda:3=cuda:0"); }
auto place_rules(const Arguments& arguments) {
  return assignments(arguments, "--place", "state_dict/encoder=cpu");
}

auto rename_rules(const Arguments& arguments) {
  return assignments(arguments, "--rename", "state_dict/encoder=backbone");
}

auto set_rules(const Arguments& arguments) {
  return assignments(arguments, "--set", "hyper_parameters/lr=0.001");
}

/// Reads each `--cast`, which is either DTYPE or SELECTOR=DTYPE.
void read_casts(const Arguments& arguments, Edits& edits) {
  Arguments rules;
  for (const std::string& word : arguments.values("--cast")) {
    if (detail::find_assignment(word) != std::string_view::npos) {
      rules.options.emplace_back("--cast", word);
    } else if (std::exchange(edits.cast, detail::parse_dtype(word))) {
      detail::fail(ErrorKind::argument, "--cast is given twice without a selector.",
                   "Give one DTYPE for all floats, and SELECTOR=DTYPE for each exception.");
    }
  }
  for (const auto& [selector, dtype] : assignments(rules, "--cast", "state_dict/encoder=bfloat16"))
    edits.cast_rules.emplace_back(selector, detail::parse_dtype(dtype));
}

Edits read_edits(const Arguments& arguments, std::span<const Device> present) {
  const auto device = [present](std::string_view typed) { return detail::parse_device(typed, present); };
  Edits edits{.keep = arguments.values("--keep"),
              .drop = arguments.values("--drop"),
              .compact = arguments.has("--compact"),
              .rename = rename_rules(arguments),
              .strip_prefix = arguments.value("--strip-prefix"),
              .root = arguments.value("--root"),
              .state_dict = arguments.has("--state-dict"),
              .set = set_rules(arguments),
              .map_strings = arguments.has("--map-strings"),
              .untie = arguments.has("--untie")};
  read_casts(arguments, edits);
  for (const auto& [selector, to] : place_rules(arguments)) edits.place.emplace_back(selector, device(to));
  DeviceMap::Pairs pairs;
  for (const auto& [from, to] : map_rules(arguments)) pairs.emplace_back(device(from), device(to));
  const std::optional<std::string> all = arguments.value("--to");
  edits.map = all ? DeviceMap(device(*all)) : DeviceMap(std::move(pairs));
  return edits;
}

/// Carries out `--restore-frozen`, and returns the paths of the weights that it put back.
std::vector<std::string> restore_frozen_weights(Checkpoint& checkpoint, const Arguments& arguments) {
  std::vector<Checkpoint> pretrained;
  for (const std::string& file : arguments.values("--restore-frozen"))
    pretrained.push_back(open_for_reading(file));
  std::vector<std::string> paths;
  if (pretrained.empty()) return paths;
  run_long_work("Hashing", [&](const Progress& progress) {
    paths = checkpoint.restore_frozen({pretrained.begin(), pretrained.end()}, progress);
  });
  return paths;
}

/// Holds all that one run has done.
struct Outcome {
  std::string_view input_format;
  bool dry_run = false;
  std::vector<std::string> restored{};
  EditReport edited{};
  SaveReport saved{};
  std::vector<std::string> warnings{};

  /// Returns the output's format as `ferry ls` would name it.
  [[nodiscard]] std::string_view output_format() const {
    if (!edited.state_dict && (input_format == "torchscript" || input_format == "pt2")) return input_format;
    return saved.format == OutputFormat::torch ? "torch-zip" : to_string(saved.format);
  }
};

std::string describe_output(const Outcome& outcome) {
  const SaveReport& saved = outcome.saved;
  const std::string_view format = outcome.output_format();
  const std::string name = saved.path.empty() ? "the output" : escaped(saved.path.string());
  const std::string facts =
      saved.is_archive
          ? text("an archive like the input, {}", human_size(saved.nbytes))
          : text("{}{}, {}{}", saved.shards == 0 ? "" : counted(saved.shards, "shard") + " of ", format,
                 human_size(saved.nbytes),
                 format == outcome.input_format ? "" : text("; the input is {}", outcome.input_format));
  if (saved.reflinked_nbytes > 0) {
    return text("Wrote {} ({}). It shares {} with the input, which was not verified.\n", name, facts,
                human_size(saved.reflinked_nbytes));
  }
  return outcome.dry_run ? text("Dry run: wrote nothing. It would write {} ({}).\n", name, facts)
                         : text("Wrote {} ({}).\n", name, facts);
}

std::string outcome_text(const Outcome& outcome) {
  std::string changes = to_text(outcome.edited);
  if (!outcome.restored.empty()) {
    if (changes == to_text(EditReport())) changes.clear();
    changes.insert(
        0, text("Restored {}, checked by fingerprint.\n", counted(outcome.restored.size(), "frozen weight")));
  }
  return changes + describe_output(outcome);
}

std::string outcome_json(const Outcome& outcome) {
  const SaveReport& saved = outcome.saved;
  JsonWriter json;
  json.begin_object().field("format", outcome.input_format).key("dry_run").boolean(outcome.dry_run);
  json.strings("restored_frozen", outcome.restored).key("edits").embed(to_json(outcome.edited));
  json.key("output").begin_object();
  saved.path.empty() ? json.key("path").null() : json.field("path", saved.path.string());
  json.field("format", saved.is_archive ? outcome.input_format : outcome.output_format());
  json.field("nbytes", saved.nbytes)
      .field("reflinked_nbytes", saved.reflinked_nbytes)
      .field("shards", saved.shards)
      .key("is_archive")
      .boolean(saved.is_archive);
  return json.end_object().strings("warnings", outcome.warnings).end_object().finish();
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
                            kJsonOption,
                            {"--reflink", "", "Share unchanged data with FILE, unverified."},
                            {"--restore-frozen", "FILE", "Put frozen weights back from this file.", true},
                            {"--set", "PATH=JSON", "Set a plain value, or <metadata>/KEY.", true},
                            {"--keep", "SELECTOR", "Remove all but this.", true},
                            {"--drop", "SELECTOR", "Remove this.", true},
                            {"--untie", "", "Give tied tensors their own memory."},
                            {"--to", "DEV", "Move every tensor to DEV."},
                            {"--map", "FROM=TO", "Move what is on FROM to TO.", true},
                            {"--place", "SELECTOR=DEV", "Move this to DEV, whatever the map says.", true},
                            {"--map-strings", "", "Let text such as \"cuda:3\" follow the move."},
                            {"--cast", "DTYPE", "Cast floats, or with SELECTOR=DTYPE some.", true},
                            {"--compact", "", "Cut storages down to what their views use."},
                            {"--rename", "SELECTOR=NEW", "Rename a key, prefix or * pattern.", true},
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
  static_cast<void>(set_rules(arguments));
}

void rewrite(Checkpoint& checkpoint, const Arguments& arguments,
             const std::optional<std::filesystem::path>& out, SaveOptions options) {
  const std::vector<std::string> input_warnings = checkpoint.warnings();
  const Edits edits = read_edits(arguments, checkpoint.devices());
  // With `-o /dev/stdout` the report must not end up inside the checkpoint.
  const bool output_is_taken = out && detail::os::is_standard_output(*out);
  const bool as_json = arguments.has(kJsonOption.name);
  Outcome outcome{.input_format = checkpoint.format(), .dry_run = options.dry_run};
  const auto warn = [&](const std::vector<std::string>& warnings) {
    for (const std::string& warning : warnings) {
      outcome.warnings.push_back(warning);
      if (!as_json || !output_is_taken) print_warning(warning);
    }
  };
  outcome.restored = restore_frozen_weights(checkpoint, arguments);
  outcome.edited = checkpoint.edit(edits);
  warn(outcome.edited.warnings);

  run_long_work("Writing", [&](const Progress& progress) {
    options.progress = progress;
    options.reflink = arguments.has("--reflink");
    outcome.saved =
        out ? checkpoint.save(*out, options) : checkpoint.save_to([](auto /*never called*/) {}, options);
  });
  warn(input_warnings);
  warn(outcome.saved.warnings);
  const std::string summary = as_json ? outcome_json(outcome) : outcome_text(outcome);
  output_is_taken ? print_message(summary) : print_result(summary);
}

}  // namespace ferry::cli
