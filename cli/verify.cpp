// Implements `ferry verify`.
#include <algorithm>

#include "base/table.h"
#include "base/text.h"
#include "base/unexamined.h"
#include "base/urls.h"
#include "command.h"
#include "input.h"
#include "long_work.h"
#include "terminal.h"

namespace ferry::cli {
namespace {

using detail::Style;
using detail::styled;
using detail::text;

std::string verdict(const std::string& name, const VerifyReport& report) {
  const std::string size = detail::human_size(report.nbytes);
  if (report.damage.empty() && report.has_checksums) {
    return text("{}: {}, {} of tensor data matches its checksums\n", name,
                report.partial.empty() ? styled("ok", Style::good, use_colour())
                                       : styled("partial", Style::odd, use_colour()),
                size);
  }
  if (report.damage.empty() && report.checked_nbytes > 0) {
    return text(
        "{}: {}, {} of tensor data matches its checksums. The rest has {}: its structure and sizes are "
        "right, its values cannot be checked\n",
        name, styled("readable", Style::good, use_colour()), detail::human_size(report.checked_nbytes),
        styled("no checksums", Style::odd, use_colour()));
  }
  if (report.damage.empty()) {
    return text("{}: {}, but it has {}: its structure and sizes are right, its values cannot be checked\n",
                name, styled("readable", Style::good, use_colour()),
                styled("no checksums", Style::odd, use_colour()));
  }
  detail::Table table({detail::Table::Align::left, detail::Table::Align::left});
  for (const VerifyReport::Damage& damage : report.damage) {
    if (damage.paths.empty()) table.add("(no tensor)").add(damage.cause);
    for (const std::string& path : damage.paths) table.add(path).add(damage.cause);
  }
  return text("{}: {}\n{}", name, styled("damaged", Style::bad, use_colour()), table.render(use_colour(), 2));
}

/// Prints the verdict or the error, or else adds it to `json`. Returns true if no damage was found.
bool verify_file(const std::string& file, detail::JsonWriter* json) {
  std::string name;
  bool is_program = false;
  VerifyReport report;
  const auto fail_with = [&](const std::exception& error) {
    print_error(error.what());
    if (json != nullptr)
      json->begin_object()
          .field("name", detail::escaped(input_path(file).string()))
          .field("error", error.what())
          .end_object();
    return false;
  };
  try {
    const Checkpoint checkpoint = open_for_reading(file);
    const std::filesystem::path path = input_path(file);
    const bool is_folder = detail::file_kind(path) == detail::FileKind::folder;
    name = is_folder ? detail::escaped(path.string()) : checkpoint.name();
    is_program = checkpoint.format() == "torchscript" || checkpoint.format() == "pt2";
    run_long_work("Verifying", [&](const Progress& progress) { report = checkpoint.verify(progress); });
    print_new_warnings(checkpoint);
  } catch (const Error& error) {
    return fail_with(error);
  } catch (const detail::UrlFailure& error) {
    return fail_with(error);
  }
  if (json != nullptr) {
    json->embed(to_json(report, name));
    return report.damage.empty();
  }
  print_result(verdict(name, report) + detail::unexamined_line(report.unexamined));
  if (!report.partial.empty()) print_result(detail::rank_part_clause(name, report.partial) + ".\n");
  if (report.damage.empty()) return true;
  const bool can_be_dropped = std::ranges::none_of(
      report.damage, [](const VerifyReport::Damage& damage) { return damage.paths.empty(); });
  print_error(text(
      "{} is damaged in {}.\n  Copy or download it again, or restore it from a backup.{}", name,
      detail::counted(report.damage.size(), "place"),
      can_be_dropped ? text(" To save the rest, leave out\n  the damaged tensors with `ferry edit {}--drop`.",
                            is_program ? "--state-dict " : "")
                     : ""));
  return false;
}

Exit run_verify(const Arguments& arguments) {
  bool all_intact = true;
  const bool as_json = arguments.has(kJsonOption.name);
  detail::JsonWriter json;
  json.begin_object().key("files").begin_array();
  for (const std::string& file : arguments.operands)
    all_intact = verify_file(file, as_json ? &json : nullptr) && all_intact;
  if (as_json) print_result(json.end_array().key("passed").boolean(all_intact).end_object().finish());
  return all_intact ? Exit::done : Exit::failed;
}

}  // namespace

Command verify_command() {
  return {
      .name = "verify",
      .summary = "Check files against their checksums, and name each damaged tensor.",
      .usage = "FILE... [--json]",
      .details =
          "Reads all tensor data, and in a folder that of every checkpoint. Only zip and\n"
          "gzip files have checksums: of any other file, only the structure and the sizes\n"
          "can be checked. The exit status is 1 if any file is damaged.",
      .required = {"FILE"},
      .max_operands = kAnyNumber,
      .options = {kJsonOption},
      .examples = {{"Check a run's checkpoints after copying them", "ferry verify checkpoints/*.ckpt"}},
      .run = run_verify,
  };
}

}  // namespace ferry::cli
