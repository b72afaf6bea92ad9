#include "formats/folders/survey.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <tuple>

#include "base/fail.h"
#include "base/limits.h"
#include "base/paths.h"
#include "codec/python_json.h"
#include "formats/formats.h"
#include "formats/nested/nested_input.h"
#include "formats/not_a_checkpoint.h"
#include "formats/safetensors/input.h"
#include "formats/sharded/dcp_input.h"
#include "formats/sharded/index_json.h"
#include "formats/sharded/shard_files.h"

namespace ferry::detail {
namespace {

namespace fs = std::filesystem;

/// A variant such as fp16 goes between the two halves of a name.
struct WeightsName {
  std::string_view stem;
  std::string_view ending;
};

/// The earlier wins. transformers takes a single file before an index, and diffusers the other way round.
constexpr auto kWeightsNames = std::to_array<WeightsName>({
    {"model", ".safetensors"},
    {"model.safetensors.index", ".json"},
    {"pytorch_model", ".bin"},
    {"pytorch_model.bin.index", ".json"},
    {"diffusion_pytorch_model.safetensors.index", ".json"},
    {"diffusion_pytorch_model.safetensors", ".index.json"},
    {"diffusion_pytorch_model", ".safetensors"},
    {"diffusion_pytorch_model.bin.index", ".json"},
    {"diffusion_pytorch_model", ".bin"},
    {"adapter_model", ".safetensors"},
    {"adapter_model", ".bin"},
});

constexpr auto kCheckpointEndings = std::to_array<std::string_view>(
    {".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".pkl", ".pickle", ".joblib", ".pt2", ".ptl", ".nemo",
     ".pth.tar", ".pt.tar", ".pt.gz", ".pth.gz", ".pkl.gz"});

/// A folder may hold a data set, so files with these endings are not even looked at. The last is part of a
/// distributed checkpoint.
constexpr auto kOtherEndings = std::to_array<std::string_view>(
    {".json", ".jsonl", ".txt", ".md",   ".yaml", ".yml", ".csv",   ".log",     ".py",       ".png",   ".jpg",
     ".jpeg", ".webp",  ".wav", ".flac", ".mp3",  ".mp4", ".arrow", ".parquet", ".metadata", ".distcp"});

struct Candidate {
  std::string variant;
  std::size_t rank;
  std::string name;
};

std::optional<Candidate> as_weights(const std::string& name) {
  for (std::size_t rank = 0; rank < kWeightsNames.size() && !is_numbered_shard(name); ++rank) {
    const auto [stem, ending] = kWeightsNames.at(rank);
    if (name.size() < stem.size() + ending.size() || !name.starts_with(stem) || !name.ends_with(ending))
      continue;
    std::string variant = name.substr(stem.size(), name.size() - stem.size() - ending.size());
    if (variant.empty() || variant.starts_with('.')) return Candidate{std::move(variant), rank, name};
  }
  return std::nullopt;
}

bool is_index(const std::string& name) {
  return name.ends_with(".json") && name.find(".index.") != std::string::npos;
}

bool has_checkpoint_ending(const std::string& name) {
  return std::ranges::any_of(kCheckpointEndings, [lower = lowercase(name)](std::string_view ending) {
    return lower.ends_with(ending);
  });
}

/// People name checkpoints freely, as in `mace.model` or `vad.jit`, so the content of any other file decides.
void sort_by_content(const fs::path& folder, const std::string& name, Survey& survey) {
  if (std::ranges::count(kOtherEndings, lowercase(fs::path(name).extension().string())) > 0 ||
      file_kind(folder / name) != FileKind::file)
    return;
  std::string head;
  try {
    const SourcePtr file = open_file(folder / name);
    head = read_string(*file, 0, std::min<std::uint64_t>(file->size(), 512));
  } catch (const Error&) {
    return survey.unexamined.push_back(text("{} (it cannot be read)", escaped(name)));
  }
  if (head.size() < 16 || !is_known_format(head)) return;
  // stable-baselines3 starts its zip files with a record named "data".
  const bool is_agent = head.starts_with("PK") && head.size() > 34 && head.compare(26, 2, "\4\0", 2) == 0 &&
                        head.compare(30, 4, "data") == 0;
  const bool is_safetensors = looks_like_safetensors(head);
  if (is_written_by_pytorch(head) || is_agent || (is_safetensors ? head[9] == '"' : head.starts_with('\x80')))
    survey.files.push_back(name);
  else if (!is_safetensors)
    survey.unexamined.push_back(text("{} (name it to look inside)", escaped(name)));
}

/// Returns the file that config.json tells transformers to load, or an empty string.
std::string configured_weights(const fs::path& folder) {
  if (file_kind(folder / "config.json") != FileKind::file) return {};
  const SourcePtr file = open_file(folder / "config.json");
  std::string json = read_string(*file, 0, file->size() > kMaxJsonBytes ? 0 : file->size());
  constexpr const char* kKey = "transformers_weights";
  if (json.find(kKey) == std::string::npos) return {};
  quote_bare_floats(json);
  const nlohmann::json config = nlohmann::json::parse(json, nullptr, false);
  if (config.is_discarded()) {
    fail(ErrorKind::format, text("{} names the folder's weights, but is not valid JSON.", file->name()),
         "Correct it, or name the file of the weights.");
  }
  const auto found = config.find(kKey);
  std::string name = found != config.end() && found->is_string() ? found->get<std::string>() : "";
  return is_shard_name(name) ? name : "";
}

/// Returns the files that the folder's indices list. An index that cannot be read is reported when it is
/// opened.
std::set<std::string> listed_shards(const fs::path& folder, const std::vector<std::string>& names) {
  std::set<std::string> shards;
  for (const std::string& name : names) {
    if (!is_index(name) || file_kind(folder / name) != FileKind::file) continue;
    try {
      for (const auto& [key, shard] : read_weight_map(*open_file(folder / name))) shards.insert(shard);
    } catch (const Error&) {
      continue;
    }
  }
  return shards;
}

void choose_weights(const fs::path& folder, const std::vector<std::string>& names, Survey& survey) {
  // `.metadata` sorts before the metadata of single ranks, and PyTorch prefers it too.
  const auto listing = std::ranges::find_if(
      names, [](const std::string& name) { return names_dcp_listing(name) || is_dcp_safetensors(name); });
  survey.weights =
      listing != names.end() && names_dcp_listing(*listing) ? *listing : configured_weights(folder);
  if (!survey.weights.empty()) return;
  std::vector<Candidate> candidates;
  for (const std::string& name : names) {
    if (std::optional<Candidate> candidate = as_weights(name)) candidates.push_back(std::move(*candidate));
  }
  std::ranges::sort(candidates, {}, [](const Candidate& one) { return std::tie(one.variant, one.rank); });
  if (!candidates.empty()) {
    survey.is_ambiguous =
        !candidates.front().variant.empty() && candidates.front().variant != candidates.back().variant;
    if (!survey.is_ambiguous) survey.weights = candidates.front().name;
  } else if (std::ranges::count_if(names, is_index) == 1) {
    survey.weights = *std::ranges::find_if(names, is_index);
  } else if (listing != names.end()) {
    survey.weights = *listing;
  }
}

}  // namespace

bool is_numbered_shard(const std::string& name) {
  const std::size_t at = name.rfind("-of-");
  const auto is_digit = [&](std::size_t i) { return i < name.size() && name[i] >= '0' && name[i] <= '9'; };
  return at != std::string::npos && is_digit(at - 1) && is_digit(at + 4);
}

Survey survey_folder(const fs::path& folder) {
  const std::vector<std::string> names = list_folder(folder);
  Survey survey;
  choose_weights(folder, names, survey);
  if (survey.weights.empty()) refuse_foreign_folder(folder, names);
  const bool has_weights = !survey.weights.empty();
  const std::set<std::string> shards = listed_shards(folder, names);
  for (const std::string& name : names) {
    const bool is_part = (names_dcp_listing(survey.weights) && name == kLightningMetadata) ||
                         (is_dcp_safetensors(survey.weights) && is_dcp_safetensors(name));
    if (name == survey.weights || name.starts_with('.') || shards.contains(name) || is_part) continue;
    if (file_kind(folder / name) == FileKind::folder) {
      survey.folders.push_back(name);
    } else if (const std::optional<std::string_view> format = foreign_format_named(name)) {
      survey.unexamined.push_back(text("{} ({})", escaped(name), *format));
    } else if (is_index(name) || has_checkpoint_ending(name)) {
      const bool is_rival = has_weights && (as_weights(name) || is_index(name) || is_numbered_shard(name));
      (is_rival ? survey.rivals : survey.files).push_back(name);
    } else {
      sort_by_content(folder, name, survey);
    }
  }
  return survey;
}

}  // namespace ferry::detail
