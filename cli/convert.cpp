// ferry convert
#include "base/fail.h"
#include "command.h"
#include "formats/formats.h"
#include "formats/sharded/index_json.h"
#include "input.h"
#include "rewrite.h"

namespace ferry::cli {
namespace {

OutputFormat chosen_format(const Arguments& arguments, const std::filesystem::path& out) {
  const std::optional<std::string> typed = arguments.value("--format");
  if (!typed)
    return detail::format_for_name(out.string().ends_with(detail::kIndexSuffix) ? out.stem().stem() : out);
  const std::string name = detail::lowercase(*typed);
  if (name != "torch" && name != "safetensors") {
    fail_usage("convert", detail::text("'{}' is not an output format.", detail::escaped(*typed)),
               "Choose torch or safetensors.");
  }
  return name == "torch" ? OutputFormat::torch : OutputFormat::safetensors;
}

/// There, shards under another name would leave the old ones to be loaded.
bool is_folder_of_index(const std::filesystem::path& out, const detail::Document& document) {
  std::error_code ignored;
  return document.format == detail::Format::hf_index &&
         document.parts.front().string().ends_with(detail::kIndexSuffix) &&
         std::filesystem::equivalent(document.parts.front().parent_path() / ".", out, ignored);
}

Exit run_convert(const Arguments& arguments) {
  check_edit_options("convert", arguments);
  const std::filesystem::path out = arguments.operands[1];
  if (out == "-")
    fail_usage("convert", "OUT needs to be the name of a file.", "To write to a pipe, use /dev/stdout.");
  Destination destination{
      .path = out, .format = chosen_format(arguments, out), .dry_run = arguments.has("--dry-run")};
  if (const std::optional<std::string> size = arguments.value("--max-shard-size")) {
    destination.max_shard_size = detail::parse_size(*size);
    if (destination.max_shard_size == 0U)
      fail_usage("convert", "a shard cannot have 0 bytes.", "Give a size such as 2GB.");
  } else if (std::error_code ignored; !out.has_filename() || out.string().ends_with(detail::kIndexSuffix) ||
                                      std::filesystem::is_directory(out, ignored)) {
    fail_usage("convert",
               detail::text("{} is a place for shards, but no size is given for them.",
                            detail::escaped(out.string())),
               "Add --max-shard-size, or name one file as OUT.");
  }
  detail::Document document = detail::open_document(input_path(arguments.operands[0]));
  if (!arguments.has("--format") && is_folder_of_index(out, document)) {
    destination.path = out / document.parts.front().filename();
    destination.format = chosen_format(arguments, *destination.path);
  }
  rewrite(document, arguments, destination);
  return Exit::done;
}

}  // namespace

Command convert_command() {
  return {
      .name = "convert",
      .summary = "Write a checkpoint in another format, whole or in shards.",
      .usage = "FILE OUT [--format FORMAT] [--max-shard-size SIZE] [EDITS]",
      .details =
          "FILE may be sharded: a Hugging Face index or its folder, or a folder of\n"
          "torch.distributed.checkpoint. With --max-shard-size, OUT is a folder, and gets\n"
          "shards and an index that transformers loads. The edits are those of `edit`.",
      .required = {"FILE", "OUT"},
      .most_operands = 2,
      .options = with_edit_options({
          {"--format", "FORMAT", "torch or safetensors. By default, by OUT's name."},
          {"--max-shard-size", "SIZE", "Write shards of at most this, such as 2GB."},
          {"--dry-run", "", "Report what would change, and write nothing."},
      }),
      .examples = {{"A Lightning checkpoint's weights, in bfloat16",
                    "ferry convert model.ckpt model.safetensors --root state_dict --cast bf16"},
                   {"Merge the shards of a distributed job", "ferry convert step_1000/ merged.pt"},
                   {"Shards for transformers",
                    "ferry convert big.pt out/ --format safetensors --max-shard-size 2GB"}},
      .run = run_convert,
  };
}

}  // namespace ferry::cli
