#include "ops/output_review.h"

#include <algorithm>
#include <array>

#include "base/paths.h"
#include "base/text.h"
#include "base/unexamined.h"
#include "formats/not_a_checkpoint.h"
#include "graph/dill.h"
#include "graph/program.h"
#include "graph/rank_parts.h"
#include "graph/values.h"
#include "ops/restore_frozen.h"

namespace ferry::detail {
namespace {

/// These endings promise something that no output is, besides those of other frameworks.
constexpr auto kOtherPromises = std::to_array<std::pair<std::string_view, std::string_view>>({
    {".gz", "a gzip file"},
    {".tgz", "a compressed tar archive"},
    {".bz2", "a bzip2 file"},
    {".xz", "an xz file"},
    {".zst", "a zstd file"},
    {".nemo", "a NeMo archive"},
    {".json", "JSON text"},
});

/// Returns what a name promises, if the output is something else.
std::optional<std::string_view> broken_promise(const Document& document, const std::filesystem::path& path,
                                               OutputFormat format) {
  if (const std::optional<std::string_view> foreign = foreign_format_named(path)) return foreign;
  const std::string ending = lowercase(path.extension().string());
  const auto* other = std::ranges::find(kOtherPromises, ending, &decltype(kOtherPromises)::value_type::first);
  if (other != kOtherPromises.end()) return other->second;
  if (ending == ".pt2" && (!document.program || document.format != Format::pt2)) return "an exported program";
  if (ending == ".ptl" && (!document.program || document.format != Format::torchscript))
    return "a TorchScript program";
  if (ending == ".safetensors" && format != OutputFormat::safetensors) return "safetensors";
  if (ending == ".joblib" && format != OutputFormat::joblib && format != OutputFormat::pickle)
    return "a joblib file";
  // torch.save files are often named like this, so it misleads only if the input really was one.
  if ((ending == ".tar" || ending == ".zip") && document.origin.archive) return "an archive like the input";
  return std::nullopt;
}

std::string_view described(OutputFormat format) {
  constexpr auto kNames =
      std::to_array<std::string_view>({"a torch zip file", "safetensors", "a plain pickle", "a joblib file"});
  return kNames.at(static_cast<std::size_t>(format));
}

/// The hub's cache keeps each file under its hash in `blobs`, and links to it from every snapshot.
std::optional<std::filesystem::path> cached_blob(const std::filesystem::path& path) {
  const auto is_hash = [](const std::string& name) {
    return (name.size() == 40 || name.size() == 64) &&
           name.find_first_not_of("0123456789abcdef") == std::string::npos;
  };
  std::error_code ignored;
  if (!is_hash(path.filename().string()) && !std::filesystem::is_symlink(path, ignored)) return std::nullopt;
  const std::filesystem::path target = std::filesystem::canonical(path, ignored);
  return is_hash(target.filename().string()) && target.parent_path().filename() == "blobs"
             ? std::optional(target)
             : std::nullopt;
}

bool is_from_safetensors(const Document& document) {
  return document.format == Format::safetensors ||
         (document.is_sharded() && document.parts.back().extension() == ".safetensors");
}

}  // namespace

std::vector<std::string> review_output(const Document& document, const SaveOptions& options,
                                       const SaveReport& saved, Compression compression) {
  std::vector<std::string> warnings;
  const std::string name = saved.path.empty() ? "The output" : escaped(saved.path.string());
  const bool torch_by_default = !options.format && saved.format == OutputFormat::torch && !saved.is_archive;
  if (options.dry_run && is_url(saved.path))
    warnings.push_back(text("A dry run does not check that {} can be written.", name));
  if (options.reflink && !options.dry_run && saved.reflinked_nbytes == 0) {
    warnings.push_back(
        text("{} shares no data with the input, so all of it was copied. Reflinks need two torch zip files "
             "on one file "
             "system such as XFS or Btrfs, and unchanged storages of 256 KiB or more.",
             name));
  }
  // An input keeps its name when it is replaced, so that name misleads nobody anew.
  if (saved.shards == 0 && !saved.is_archive && !same_file(saved.path, document.origin.file)) {
    const bool is_gzip = compression == Compression::gzip && saved.path.extension() == ".gz";
    if (const auto promise = broken_promise(document, is_gzip ? saved.path.stem() : saved.path, saved.format))
      warnings.push_back(text("{} is {}, although its name promises {}.", name,
                              document.program ? program_noun(document) : described(saved.format), *promise));
  }
  if (torch_by_default && saved.shards == 0 &&
      (document.format == Format::pickle || document.format == Format::joblib)) {
    const std::string_view own = to_string(document.format);
    warnings.push_back(text(
        "{} is a torch zip file, so it needs torch.load, and {}.load cannot open it as it did the input. "
        "To keep the input's format, add --format {} (in a program, choose the format \"{}\").",
        name, own, own, own));
  }
  if (torch_by_default && saved.shards > 0 && is_from_safetensors(document)) {
    warnings.push_back(
        text("{} is safetensors, but the shards are torch .bin files. To keep safetensors, add --format "
             "safetensors (in a program, choose that format).",
             document.name));
  }
  const auto is_on_accelerator = [&](StorageId id) { return document.storages[id].device.is_accelerator(); };
  if (saved.format == OutputFormat::safetensors && document.sent_to_accelerator &&
      std::ranges::any_of(used_storages(document), is_on_accelerator)) {
    warnings.emplace_back(
        "Safetensors records no devices, so the move has no effect on the output. Choose the device when "
        "you load it, or write a torch file.");
  }
  const bool is_export = saved.format == OutputFormat::safetensors || saved.shards > 0;
  if (is_export && document.format != Format::in_memory && leaves_out_frozen(document)) {
    warnings.push_back(text(
        "{} has only fingerprints of its frozen weights, so a model that is loaded from it alone lacks them. "
        "To put them back, add --restore-frozen PRETRAINED (in a program, call restore_frozen).",
        name));
  }
  if (const auto blob = cached_blob(saved.path)) {
    warnings.push_back(
        text("{} is a blob of the Hugging Face cache, which is named by the hash of its content. Every "
             "snapshot that links to it gets the changed file, and the hub's tools will not notice. To "
             "get the original back, download it again with force_download=True.",
             escaped(blob->string())));
  }
  if (saved.format != OutputFormat::safetensors && holds_code_from_dill(document)) {
    warnings.push_back(
        text("{} holds functions or classes that dill pickled with their code, and in the output they may be "
             "incomplete. Keep the input, and check the output by loading it.",
             document.name));
  }
  if (const std::vector<std::string> partial = partial_tensors(document); !partial.empty()) {
    warnings.push_back(text("{}. To save the whole state, call tensorferry.distributed.save on every rank.",
                            rank_part_clause(name, partial)));
  }
  std::vector<std::string> left_out =
      document.origin.archive && !saved.is_archive ? document.unexamined : std::vector<std::string>();
  for (const std::string& companion : document.origin.companions) left_out.push_back(escaped(companion));
  if (!left_out.empty()) warnings.push_back(text("{} does not include {}.", name, listed(left_out)));
  return warnings;
}

}  // namespace ferry::detail
