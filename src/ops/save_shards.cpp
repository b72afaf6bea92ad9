// Replacing the index is the one step that readers can see. Until then the new shards have no names, and then
// names that nothing has: an older checkpoint in the folder stays whole up to that step, and goes after it.
// Writers hold the folder's lock throughout, or two would choose the same names.
#include "ops/save_shards.h"

#include <algorithm>
#include <array>
#include <optional>
#include <set>

#include "base/fail.h"
#include "formats/sharded/index_json.h"
#include "formats/sharded/shard_files.h"
#include "io/transfer/write_layout.h"
#include "ops/save.h"
#include "os/os.h"

namespace ferry::detail {
namespace {

namespace fs = std::filesystem;

bool is_taken(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

/// model-00001-of-00003.safetensors, or where that is taken model-v2-00001-of-00003.safetensors.
std::vector<std::string> free_names(const fs::path& unsharded, std::size_t count,
                                    const std::set<std::string>& older) {
  for (int version = 1;; ++version) {
    std::vector<std::string> names;
    for (std::size_t i = 1; i <= count; ++i) {
      names.push_back(text("{}{}-{:05}-of-{:05}{}", unsharded.stem().string(),
                           version > 1 ? text("-v{}", version) : "", i, count,
                           unsharded.extension().string()));
    }
    if (std::ranges::none_of(names, [&](const std::string& name) {
          return older.contains(name) || is_taken(unsharded.parent_path() / name);
        }))
      return names;
  }
}

/// The shards that `index` lists, of those that are named as its own. Nothing if it is there but unreadable.
std::optional<std::set<std::string>> own_shards(const fs::path& index, const fs::path& unsharded) {
  std::set<std::string> names;
  try {
    for (const auto& [key, name] : read_weight_map(*open_file(index))) {
      if (is_shard_name(name) && name.starts_with(unsharded.stem().string() + '-') &&
          name.find('/') == std::string::npos)
        names.insert(name);
    }
  } catch (const Error& error) {
    if (error.system_code() != ENOENT) return std::nullopt;
  }
  return names;
}

/// Removes what it is given, last first, unless it is released.
struct RemoveOnFailure {
  std::vector<fs::path> paths;

  RemoveOnFailure() = default;
  RemoveOnFailure(const RemoveOnFailure&) = delete;
  RemoveOnFailure& operator=(const RemoveOnFailure&) = delete;
  ~RemoveOnFailure() {
    std::error_code ignored;
    for (auto path = paths.rbegin(); path != paths.rend(); ++path) fs::remove(*path, ignored);
  }
};

void make_folder(const fs::path& folder, RemoveOnFailure& created) {
  fs::path partial;
  for (const fs::path& part : folder) {
    std::error_code error;
    if (fs::create_directory(partial /= part, error)) created.paths.push_back(partial);
    if (error)
      fail_system(error.value() == EEXIST ? ENOTDIR : error.value(), "create the folder",
                  escaped(partial.string()));
  }
}

void commit_shard(Sink& sink, const fs::path& path, RemoveOnFailure& created) {
  created.paths.push_back(path);
  try {
    sink.commit();
  } catch (const Error& error) {
    fail_system(error.system_code(), "write", escaped(path.string()));  // However far it got, it is removed.
  }
}

void remove_old_shard(const fs::path& path, std::vector<std::string>& warnings) {
  std::error_code error;
  fs::remove(path, error);
  if (!error) return;
  warnings.push_back(text("{} belongs to the old checkpoint, but could not be removed: {}.",
                          escaped(path.string()), error.message()));
}

/// Writing through the link would give another folder an index of shards that it does not have.
void refuse_linked_index(const fs::path& index) {
  if (std::error_code ignored; !fs::is_symlink(index, ignored)) return;
  fail(ErrorKind::argument,
       text("{} is a symlink, so replacing it would break the checkpoint that it points to.",
            escaped(index.string())),
       "Write the shards to another folder.");
}

/// Warns of the file that transformers would pick from the folder in place of `index`.
std::vector<std::string> warn_of_rivals(const fs::path& index, const fs::path& unsharded) {
  std::vector<fs::path> rivals{unsharded};
  if (unsharded.filename() == "pytorch_model.bin") {
    rivals.insert(rivals.begin(), {index.parent_path() / "model.safetensors",
                                   index.parent_path() / "model.safetensors.index.json"});
  }
  const auto rival = std::ranges::find_if(rivals, is_taken);
  if (rival == rivals.end()) return {};
  return {text("{} is still there, and what opens the folder may load it rather than the new shards.",
               escaped(rival->string()))};
}

}  // namespace

fs::path shard_index_path(const fs::path& out, OutputFormat format) {
  const std::string name = out.filename().string();
  if (name.ends_with(kIndexSuffix)) return out;
  constexpr auto kFileEndings =
      std::to_array<std::string_view>({".safetensors", ".bin", ".pt", ".pth", ".ckpt"});
  std::error_code ignored;
  const bool names_a_file =
      std::ranges::count(kFileEndings, out.extension().string()) > 0 && !fs::is_directory(out, ignored);
  return fs::path(names_a_file ? out
                               : out / (format == OutputFormat::safetensors ? "model.safetensors"
                                                                            : "pytorch_model.bin")) +=
         kIndexSuffix;
}

std::vector<std::string> write_shards(const Document& document, const std::vector<ShardPlan>& shards,
                                      const fs::path& index, const Progress& progress) {
  refuse_linked_index(index);
  allow_open_files(shards.size());
  const fs::path folder = index.parent_path();
  const fs::path unsharded = index.string().substr(0, index.string().size() - kIndexSuffix.size());
  if (!is_utf8(unsharded.filename().string()))
    fail(ErrorKind::argument, "an index cannot list shards whose names are not UTF-8.",
         "Choose another name.");
  std::uint64_t total = 0;
  for (const ShardPlan& shard : shards) total += shard.output.layout.size();
  os::File lock;  // It outlives the created, whose names another writer could take.
  RemoveOnFailure created;
  make_folder(folder, created);
  lock = os::lock_folder(folder, [&] {
    if (progress) progress(0, total);
  });
  const std::set<std::string> older = own_shards(index, unsharded).value_or(std::set<std::string>());
  const std::vector<std::string> names = free_names(unsharded, shards.size(), older);
  const std::unique_ptr<Sink> index_sink = create_file(index, true);

  std::uint64_t done = 0;
  std::uint64_t data_bytes = 0;
  WeightMap weights;
  std::vector<std::unique_ptr<Sink>> sinks;
  for (std::size_t i = 0; i < shards.size(); ++i) {
    const auto overall = [&](std::uint64_t part, std::uint64_t /*of*/) {
      progress(std::min(done + part, total), total);
    };
    stream_output(document, shards[i].output, *sinks.emplace_back(create_file(folder / names[i], true)),
                  progress ? overall : Progress());
    done += shards[i].output.layout.size();
    data_bytes += shards[i].nbytes;
    for (const std::string& key : shards[i].keys) weights[key] = names[i];
  }
  Layout listing;
  listing.add_bytes(index_json(weights, data_bytes));
  static_cast<void>(write_layout(listing, *index_sink));

  for (std::size_t i = 0; i < shards.size(); ++i) commit_shard(*sinks[i], folder / names[i], created);
  try {
    index_sink->commit();
  } catch (const Error&) {
    // It may have been renamed all the same, so the shards go only if it plainly does not list them.
    const auto listed = own_shards(index, unsharded);
    if (!listed || listed->contains(names.front())) created.paths.clear();
    throw;
  }
  created.paths.clear();
  std::vector<std::string> warnings = warn_of_rivals(index, unsharded);
  for (const std::string& name : older) remove_old_shard(folder / name, warnings);
  return warnings;
}

}  // namespace ferry::detail
