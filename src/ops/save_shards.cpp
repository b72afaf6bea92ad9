// Readers see only one step of a sharded save, which is the replacement of the index. The new shards are
// first written with no names, and then get names that no file has. So an older checkpoint in the folder
// stays whole until its index is replaced, and its shards are removed only afterwards. A writer holds the
// folder's lock throughout, because two writers would otherwise choose the same names.
//
// A server has neither unnamed files nor locks. There each shard gets its free name as soon as it is written.
#include "ops/save_shards.h"

#include <algorithm>
#include <array>
#include <optional>
#include <set>

#include "base/fail.h"
#include "base/index_name.h"
#include "base/limits.h"
#include "base/urls.h"
#include "formats/sharded/index_json.h"
#include "formats/sharded/shard_files.h"
#include "formats/sharded/shard_plan.h"
#include "io/transfer/write_layout.h"
#include "ops/write_output.h"
#include "os/os.h"

namespace ferry::detail {
namespace {

namespace fs = std::filesystem;

/// A shard holds two descriptors until it has its name, so larger checkpoints are named in batches.
constexpr std::size_t kUnnamedShards = 32;

bool is_taken(const fs::path& path) {
  std::error_code ignored;
  return is_url(path) ? file_kind(path) != FileKind::missing : fs::exists(fs::symlink_status(path, ignored));
}

/// Returns names such as model-00001-of-00003.safetensors or, if those are taken, model-v2-00001-of-00003....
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

/// Returns the shards that `index` lists and that are named after it, or nothing if it cannot be read.
std::optional<std::set<std::string>> own_shards(const fs::path& index, const fs::path& unsharded) {
  std::set<std::string> names;
  if (is_url(index) && !is_taken(index)) return names;
  try {
    for (const auto& [key, name] : read_weight_map(*open_file(index))) {
      if (is_shard_name(name) && name.starts_with(unsharded.stem().string() + '-') &&
          !fs::path(name).has_parent_path())
        names.insert(name);
    }
  } catch (const Error& error) {
    if (error.system_code() != ENOENT) return std::nullopt;
  }
  return names;
}

/// Removes files, or empty local folders, in order. Returns a warning for each that stays.
std::vector<std::string> remove_old(const std::vector<fs::path>& paths) {
  std::vector<std::string> warnings;
  const auto warn = [&](const std::string& path, std::string_view cause) {
    warnings.push_back(
        text("{} belongs to the old checkpoint, but could not be removed: {}.", escaped(path), cause));
  };
  if (!paths.empty() && is_url(paths.front())) {
    std::vector<std::string> urls(paths.size());
    std::ranges::transform(paths, urls.begin(), url_text);
    for (const std::string& left : url_system(paths.front())->remove(urls))
      warn(left, "the server refused or did not answer");
    return warnings;
  }
  for (const fs::path& path : paths) {
    std::error_code error;
    fs::remove(path, error);
    if (error) warn(path.string(), error.message());
  }
  return warnings;
}

/// Removes its paths in reverse order when it is destroyed. A save that succeeds clears them first.
struct RemoveOnFailure {
  std::vector<fs::path> paths;

  RemoveOnFailure() = default;
  RemoveOnFailure(const RemoveOnFailure&) = delete;
  RemoveOnFailure& operator=(const RemoveOnFailure&) = delete;
  ~RemoveOnFailure() { remove_old({paths.rbegin(), paths.rend()}); }
};

/// Returns `folder` and the folders above it, outermost first, as far as they do not exist.
std::vector<fs::path> missing_folders(fs::path folder) {
  std::vector<fs::path> missing;
  for (; folder.has_relative_path() && file_kind(folder) != FileKind::folder; folder = folder.parent_path())
    missing.insert(missing.begin(), folder);
  return missing;
}

void make_folder(const fs::path& folder, RemoveOnFailure& created) {
  if (is_url(folder)) return url_system(folder)->make_folder(url_text(folder));
  for (const fs::path& missing : missing_folders(folder)) {
    std::error_code error;
    if (fs::create_directory(missing, error)) created.paths.push_back(missing);
    if (error)
      fail_system(error.value() == EEXIST ? ENOTDIR : error.value(), "create the folder",
                  escaped(missing.string()));
  }
}

void commit_shard(Sink& sink, const fs::path& path, RemoveOnFailure& created) {
  created.paths.push_back(path);
  try {
    sink.commit();
  } catch (const Error& error) {
    fail_system(error.system_code(), "write", escaped(path.string()));  // The shard is removed again.
  }
}

/// Refuses an index that is a symlink. Writing through it would give another folder an index of shards that
/// it does not have.
void refuse_linked_index(const fs::path& index) {
  if (std::error_code ignored; !fs::is_symlink(index, ignored)) return;
  fail(ErrorKind::argument,
       text("{} is a symlink, so replacing it would break the checkpoint that it points to.",
            escaped(index.string())),
       "Write the shards to another folder.");
}

/// Warns of the file that transformers would pick from the folder in place of `index`.
std::vector<std::string> shadowing_warnings(const fs::path& index, const fs::path& unsharded) {
  std::vector<fs::path> preferred{unsharded};
  if (unsharded.filename() == "pytorch_model.bin") {
    preferred.insert(preferred.begin(), {index.parent_path() / "model.safetensors",
                                         index.parent_path() / "model.safetensors.index.json"});
  }
  const auto found = std::ranges::find_if(preferred, is_taken);
  if (found == preferred.end()) return {};
  return {text("{} is still there, and what opens the folder may load it rather than the new shards.",
               escaped(found->string()))};
}

fs::path shard_index_path(const fs::path& out, OutputFormat format) {
  if (names_an_index(out)) return out;
  constexpr auto kFileEndings =
      std::to_array<std::string_view>({".safetensors", ".bin", ".pt", ".pth", ".ckpt"});
  const bool names_a_file =
      std::ranges::count(kFileEndings, out.extension().string()) > 0 && file_kind(out) != FileKind::folder;
  return fs::path(names_a_file ? out
                               : out / (format == OutputFormat::safetensors ? "model.safetensors"
                                                                            : "pytorch_model.bin")) +=
         kIndexSuffix;
}

/// Returns the name that the checkpoint would have as one file: `out/model.safetensors`.
fs::path unsharded_name(const fs::path& index) {
  return index.string().substr(0, index.string().size() - kIndexSuffix.size());
}

/// Chooses the path of the index and the format. In the input's own folder they are the input's, since
/// shards under another name would leave the old ones to be loaded.
std::pair<fs::path, OutputFormat> choose_index(const Document& document, fs::path out,
                                               std::optional<OutputFormat> format) {
  if (!format && document.format == Format::hf_index && names_an_index(document.parts.front()) &&
      same_file(document.parts.front().parent_path() / ".", out)) {
    out /= document.parts.front().filename();
  }
  if (!format) format = format_for_name(names_an_index(out) ? unsharded_name(out) : out);
  return {shard_index_path(out, *format), *format};
}

void commit_index(Sink& sink, const fs::path& index, const std::string& new_shard, RemoveOnFailure& created) {
  try {
    sink.commit();
  } catch (const Error&) {
    // The index may have been replaced despite the error, so the new shards are removed only if it certainly
    // does not list them.
    const auto listed = own_shards(index, unsharded_name(index));
    if (!listed || listed->contains(new_shard)) created.paths.clear();
    throw;
  }
  created.paths.clear();
}

/// Fails as write_shards() would before it writes any data, but creates nothing.
void check_shards_writable(const std::vector<ShardPlan>& shards, const fs::path& index, std::uint64_t total) {
  if (is_url(index)) return;
  std::uint64_t largest = 0;
  for (const ShardPlan& shard : shards) largest = std::max(largest, shard.output.layout.size());
  if (const std::vector<fs::path> missing = missing_folders(index.parent_path()); !missing.empty()) {
    if (is_taken(missing.front()))
      fail_system(ENOTDIR, "create the folder", escaped(missing.front().string()));
    // Making a folder needs the same rights as making a file.
    return check_writable(missing.front(), largest, total - largest);
  }
  check_writable(index, 0);
  check_writable(index.parent_path() / free_names(unsharded_name(index), shards.size(), {}).front(), largest,
                 total - largest);
}

Layout plan_index(const Document& document, const std::vector<ShardPlan>& shards,
                  const std::vector<std::string>& names) {
  std::uint64_t data_bytes = 0;
  WeightMap weights;
  for (std::size_t i = 0; i < shards.size(); ++i) {
    data_bytes += shards[i].nbytes;
    for (const std::string& key : shards[i].keys) weights[key] = names[i];
  }
  Layout listing(index_json(weights, data_bytes));
  if (listing.size() <= kMaxJsonBytes) return listing;
  fail(ErrorKind::limit,
       text("the names of the tensors of {} need an index of more than {}.", document.name,
            human_size(kMaxJsonBytes)),
       "Write one torch file.");
}

/// Makes the folder if need be, and returns warnings.
std::vector<std::string> write_shards(const Document& document, const std::vector<ShardPlan>& shards,
                                      const fs::path& index, const SaveOptions& options) {
  os::allow_open_files(2 * std::min(shards.size(), kUnnamedShards));
  const Progress& progress = options.progress;
  const fs::path folder = index.parent_path();
  const fs::path unsharded = unsharded_name(index);
  std::uint64_t total = 0;
  for (const ShardPlan& shard : shards) total += shard.output.layout.size();
  // The lock must outlive `created`, or another writer could take those names before they are removed.
  os::File lock;
  RemoveOnFailure created;
  make_folder(folder, created);
  const bool is_remote = is_url(index);
  const auto waiting = [&] {
    if (progress) progress(0, total);
  };
  if (!is_remote) lock = os::lock_folder(folder, waiting);
  const std::set<std::string> older = own_shards(index, unsharded).value_or(std::set<std::string>());
  const std::vector<std::string> names = free_names(unsharded, shards.size(), older);
  const Layout listing = plan_index(document, shards, names);
  const std::unique_ptr<Sink> index_sink = is_remote ? nullptr : create_file(index, options.durable);

  std::uint64_t done = 0;
  std::vector<std::unique_ptr<Sink>> sinks;
  std::size_t named = 0;
  const auto name_written_shards = [&] {
    for (const std::unique_ptr<Sink>& sink : sinks) commit_shard(*sink, folder / names[named++], created);
    sinks.clear();
  };
  for (std::size_t i = 0; i < shards.size(); ++i) {
    if (sinks.size() == kUnnamedShards) name_written_shards();
    const auto overall = [&](std::uint64_t part, std::uint64_t /*of*/) {
      progress(std::min(done + part, total), total);
    };
    until_uploaded([&] {
      std::unique_ptr<Sink> sink = create_file(folder / names[i], options.durable);
      write_output(document, shards[i].output, *sink, progress ? overall : Progress());
      is_remote ? commit_shard(*sink, folder / names[i], created) : sinks.push_back(std::move(sink));
    });
    done += shards[i].output.layout.size();
  }
  if (is_remote) {
    created.paths.clear();  // An upload that fails or is given up may still take effect, so the shards stay.
    until_uploaded([&] {
      const std::unique_ptr<Sink> sink = create_file(index, options.durable);
      static_cast<void>(write_layout(listing, *sink));
      sink->commit();
    });
  } else {
    static_cast<void>(write_layout(listing, *index_sink));
    name_written_shards();
    commit_index(*index_sink, index, names.front(), created);
  }
  std::vector<fs::path> replaced;
  replaced.reserve(older.size());
  for (const std::string& name : older) replaced.push_back(folder / name);
  return remove_old(replaced);
}

}  // namespace

SaveReport save_shards(const Document& document, const fs::path& out, const SaveOptions& options) {
  if (options.max_shard_size == 0U)
    fail(ErrorKind::argument, "a shard cannot have 0 bytes.", "Give a size such as 2GB.");
  if (options.format == OutputFormat::pickle || options.format == OutputFormat::joblib)
    fail(ErrorKind::argument, "shards are torch or safetensors files.",
         "Choose one of those formats, or write one file.");
  const auto [index, format] = choose_index(document, out, options.format);
  const std::vector<ShardPlan> shards = plan_shards(document, format, options.max_shard_size.value());
  refuse_linked_index(index);
  if (!is_utf8(index.filename().string()))
    fail(ErrorKind::argument, "an index cannot list shards whose names are not UTF-8.",
         "Choose another name.");

  SaveReport report{.nbytes = 0, .warnings = {}, .format = format, .path = index, .shards = shards.size()};
  const auto add_new = [&report](const std::vector<std::string>& warnings) {
    for (const std::string& warning : warnings) {
      if (std::ranges::count(report.warnings, warning) == 0) report.warnings.push_back(warning);
    }
  };
  for (const ShardPlan& shard : shards) {
    report.nbytes += shard.output.layout.size();
    add_new(shard.output.warnings);
  }
  add_new(shadowing_warnings(index, unsharded_name(index)));
  options.dry_run ? check_shards_writable(shards, index, report.nbytes)
                  : add_new(write_shards(document, shards, index, options));
  return report;
}

}  // namespace ferry::detail
