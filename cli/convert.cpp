// Implements `ferry convert`.
#include "base/fail.h"
#include "base/index_name.h"
#include "base/urls.h"
#include "command.h"
#include "input.h"
#include "rewrite.h"

namespace ferry::cli {
namespace {

bool is_folder(const std::filesystem::path& out) {
  try {
    return detail::file_kind(out) == detail::FileKind::folder;
  } catch (const detail::UrlFailure&) {
    return false;  // Credentials may allow writing and nothing else. If not, the upload reports it.
  }
}

Exit run_convert(const Arguments& arguments) {
  check_edit_options("convert", arguments);
  const std::filesystem::path out = file_path(arguments.operands[1]);
  if (out == "-")
    fail_usage("convert", "OUT needs to be the name of a file.", "To write to a pipe, use /dev/stdout.");
  SaveOptions options{.format = chosen_format("convert", arguments), .dry_run = arguments.has("--dry-run")};
  if (const std::optional<std::string> size = arguments.value("--max-shard-size")) {
    options.max_shard_size = detail::parse_size(*size);
  } else if (!out.has_filename() || detail::names_an_index(out) || is_folder(out)) {
    fail_usage("convert",
               detail::text("{} is a place for shards, but no size is given for them.",
                            detail::escaped(out.string())),
               "Add --max-shard-size, or name one file as OUT.");
  }
  Checkpoint checkpoint = Checkpoint::open(input_path(arguments.operands[0]));
  rewrite(checkpoint, arguments, file_path(arguments.operands[1]), options);
  return Exit::done;
}

}  // namespace

Command convert_command() {
  return {
      .name = "convert",
      .summary = "Write a checkpoint in another format, whole or in shards.",
      .usage = "FILE OUT [--format FORMAT] [--max-shard-size SIZE] [EDITS]",
      .details =
          "FILE may be a Hugging Face folder or index, a torch.distributed.checkpoint\n"
          "folder, or an archive. With --max-shard-size, OUT is a folder, and gets\n"
          "shards and an index that transformers loads. The edits are those of `edit`.",
      .required = {"FILE", "OUT"},
      .max_operands = 2,
      .options = with_edit_options({
          kFormatOption,
          {"--max-shard-size", "SIZE", "Write shards of at most this, such as 2GB."},
          {"--dry-run", "", "Report what would change, and write nothing."},
      }),
      .examples = {{"A Lightning checkpoint's weights, in bfloat16",
                    "ferry convert model.ckpt model.safetensors --root state_dict --cast bf16"},
                   {"In bfloat16, except for the biases",
                    "ferry convert model.ckpt small.ckpt --cast bf16 --cast '**/*.bias=float32'"},
                   {"Merge the shards of a distributed job", "ferry convert step_1000/ merged.pt"},
                   {"Shards for transformers",
                    "ferry convert big.pt out/ --format safetensors --max-shard-size 2GB"}},
      .run = run_convert,
  };
}

}  // namespace ferry::cli
