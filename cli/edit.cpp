// Implements `ferry edit`.
#include "base/fail.h"
#include "command.h"
#include "input.h"
#include "rewrite.h"

namespace ferry::cli {
namespace {

void check_destination(const Arguments& arguments) {
  const bool in_place = arguments.has("--in-place");
  if (in_place && arguments.has("--output")) fail_usage("edit", "-o and --in-place cannot be used together.");
  if (!in_place && !arguments.has("--output") && !arguments.has("--dry-run")) {
    fail_usage("edit", "edit needs to know where to write.",
               "Add -o OUT for a new file, --in-place to replace this one, or --dry-run to only look.");
  }
  if (arguments.value("--output") == "-") {
    fail_usage("edit", "-o needs the name of a file.", "To write to a pipe, use -o /dev/stdout.");
  }
  if (std::error_code ignored;
      in_place && std::filesystem::is_other(input_path(arguments.operands.front()), ignored)) {
    detail::fail(ErrorKind::unsupported,
                 detail::text("{} is a pipe or a device, so it cannot be edited in place.",
                              detail::escaped(input_path(arguments.operands.front()).string())),
                 "Use -o OUT.");
  }
}

Exit run_edit(const Arguments& arguments) {
  check_edit_options("edit", arguments);
  check_destination(arguments);
  const std::optional<OutputFormat> format = chosen_format("edit", arguments);
  const std::filesystem::path input = input_path(arguments.operands.front());
  Checkpoint checkpoint = Checkpoint::open(input);

  if (arguments.has("--in-place") && checkpoint.is_sharded()) {
    detail::fail(
        ErrorKind::unsupported,
        detail::text("{} is {}, so it cannot be edited in place.", checkpoint.name(),
                     checkpoint.format() == "collection" ? "several checkpoints" : "sharded"),
        checkpoint.format() == "collection"
            ? "Edit each of its files on its own."
            : "Use -o OUT for one file, or `ferry convert` with --max-shard-size, whose OUT may be the "
              "same folder.");
  }
  std::optional<std::filesystem::path> out;
  if (const std::optional<std::string> word = arguments.value("--output")) out = file_path(*word);
  SaveOptions options{.format = format, .dry_run = arguments.has("--dry-run")};
  // In place the content decides, not the name. For a pickle the library's default comes with its warning.
  if (!out && !format && checkpoint.format() != "pickle" && checkpoint.format() != "joblib")
    options.format = checkpoint.format() == "safetensors" ? OutputFormat::safetensors : OutputFormat::torch;
  if (arguments.has("--in-place")) out = input;
  rewrite(checkpoint, arguments, out, options);
  return Exit::done;
}

}  // namespace

Command edit_command() {
  return {
      .name = "edit",
      .summary = "Change devices, dtypes, names or values, and write the result.",
      .usage = "FILE (-o OUT | --in-place) [EDITS] [--dry-run] [--json]",
      .details =
          "Edits apply in the order below, however they are given, and name the input's\n"
          "paths as `ferry ls` prints them. Bare `cuda` as FROM means every index. Ties and\n"
          "views are kept. The write is atomic: if it fails, nothing has changed.",
      .required = {"FILE"},
      .max_operands = 1,
      .options = with_edit_options({
          {"--output", "OUT", "Write a torch zip file, or *.safetensors.", false, "-o"},
          {"--in-place", "", "Replace FILE."},
          kFormatOption,
          {"--dry-run", "", "Report what would change, and write nothing."},
      }),
      .examples = {{"Trained on cuda:3, to run on a host with one GPU",
                    "ferry edit model.ckpt --map cuda:3=cuda:0 -o deploy.ckpt"},
                   {"For a host with no GPU, without the scratch images",
                    "ferry edit model.ckpt --to cpu --drop 'state_dict/*_image' -o deploy.ckpt"},
                   {"Start the count again, under a new name",
                    R"(ferry edit model.ckpt --set epoch=0 --set 'name="tuned"' -o tuned.ckpt)"},
                   {"Only the weights", "ferry edit model.ckpt --root state_dict -o weights.safetensors"}},
      .run = run_edit,
  };
}

}  // namespace ferry::cli
