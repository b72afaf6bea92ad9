#include "formats/folders/folder_input.h"

#include <algorithm>
#include <array>
#include <set>

#include "base/fail.h"
#include "base/limits.h"
#include "base/paths.h"
#include "formats/folders/survey.h"
#include "formats/formats.h"
#include "formats/nested/collection.h"
#include "formats/nested/nested_input.h"
#include "formats/not_a_checkpoint.h"
#include "formats/sharded/dcp_input.h"
#include "os/os.h"

namespace ferry::detail {
namespace {

namespace fs = std::filesystem;

/// Trainers save these beside the weights, and nobody would take one for them.
bool is_training_state(const std::string& name) {
  constexpr auto kStarts =
      std::to_array<std::string_view>({"optimizer", "scheduler", "rng_state", "random_states",
                                       "training_args", "scaler", "sampler", "custom_checkpoint"});
  return std::ranges::any_of(kStarts, [&](std::string_view start) { return name.starts_with(start); });
}

std::vector<std::string> printable(std::vector<std::string> names) {
  for (std::string& name : names) name = escaped(name);
  return names;
}

bool is_distributed(const std::string& weights) {
  return names_dcp_listing(weights) || is_dcp_safetensors(weights);
}

void read_weights(const fs::path& folder, const std::string& weights, Document& document) {
  if (is_distributed(weights)) document.name = escaped(folder.string());
  is_dcp_safetensors(weights) ? read_dcp_safetensors(folder, document)
                              : read_path(folder / weights, document);
}

/// `prefix` leads from the folder that was opened to this one.
void note_unread(const Survey& survey, const std::string& prefix, Document& document) {
  for (const std::string& name : survey.rivals)
    document.unexamined.push_back(text("{} (other weights)", escaped(prefix + name)));
  for (const std::string& part : survey.unexamined) document.unexamined.push_back(escaped(prefix) + part);
}

void warn_of_rivals(const fs::path& folder, const Survey& survey, std::vector<std::string> rivals,
                    Document& document) {
  if (rivals.empty()) return;
  document.warnings.push_back(text(
      "{} opens as {}, but also holds {}. To read other weights, name their file.", escaped(folder.string()),
      is_distributed(survey.weights) ? "a distributed checkpoint" : escaped(survey.weights),
      listed(printable(std::move(rivals)))));
}

/// Returns true if a look into the folder, and no deeper than `depth` below it, shows anything of interest.
// NOLINTNEXTLINE(misc-no-recursion): the depth is limited.
bool may_hold_checkpoints(const fs::path& folder, std::uint64_t depth) {
  try {
    const Survey survey = survey_folder(folder);
    if (!survey.weights.empty() || !survey.files.empty() || !survey.unexamined.empty()) return true;
    if (depth == 0) return !survey.folders.empty();
    for (const std::string& name : survey.folders) {
      if (may_hold_checkpoints(folder / name, depth - 1)) return true;
    }
    return false;
  } catch (const Error&) {
    return true;
  }
}

/// Visits a folder and those below it, each once. Names lead from the top, and a prefix ends in a slash.
struct FolderWalk {
  // NOLINTNEXTLINE(misc-no-recursion): the depth is limited.
  void run(const fs::path& folder, const Survey& survey, const std::string& prefix = {},
           std::uint64_t depth = 0) {
    if (depth == 0) visited.insert(canonical_path(folder));
    visit(folder, survey, prefix);
    for (const std::string& name : survey.folders) {
      if (!visited.insert(canonical_path(folder / name)).second) continue;
      std::optional<Survey> inner;
      if (depth < kMaxFolderDepth) {
        attempt(prefix + name, [&] { inner = survey_folder(folder / name); });
      } else {
        unexamined.push_back(text("{} (more than {} folders deep)", escaped(prefix + name), kMaxFolderDepth));
      }
      if (inner) run(folder / name, *inner, prefix + name + '/', depth + 1);
    }
  }

  std::function<void(const fs::path& folder, const Survey& survey, const std::string& prefix)> visit;
  /// This runs a step that may fail for one entry alone.
  std::function<void(const std::string& name, const std::function<void()>& step)> attempt;
  std::vector<std::string>& unexamined;
  std::set<fs::path> visited{};
};

/// Opening a pipe that a folder happens to hold could wait for ever.
void refuse_streams(const fs::path& path) {
  if (file_kind(path) == FileKind::other)
    fail(ErrorKind::format, text("{} is a pipe or a device.", escaped(path.string())), "Name it to read it.");
}

/// Reads every checkpoint in and below a folder. One that cannot be read is noted, and stops nothing.
class FolderReader {
 public:
  FolderReader(const fs::path& top, Document& document)
      : top_(top), document_(document), collection_(document) {
    document.name = escaped(top.string());
    document.origin.folder = absolute_path(top);
  }

  void read(const Survey& survey) {
    FolderWalk{std::bind_front(&FolderReader::add_folder, this),
               std::bind_front(&FolderReader::attempt, this), document_.unexamined}
        .run(top_, survey);
    if (!document_.origin.members.empty()) return;
    if (first_error_) std::rethrow_exception(first_error_);
    fail_folder(top_, document_.unexamined);
  }

 private:
  void add_folder(const fs::path& folder, const Survey& survey, const std::string& prefix) {
    note_unread(survey, prefix, document_);
    if (!survey.weights.empty()) {
      warn_of_rivals(folder, survey, survey.rivals, document_);
      attempt(prefix + survey.weights, [&] {
        Document weights =
            read_within(document_, [&](Document& part) { read_weights(folder, survey.weights, part); });
        if (prefix.empty()) document_.format = weights.program ? Format::collection : weights.format;
        note_member(is_distributed(survey.weights) ? folder : folder / survey.weights, weights);
        collection_.add_keys(prefix, survey.weights, std::move(weights));
      });
    }
    if (std::ranges::any_of(survey.files, is_numbered_shard)) {
      document_.warnings.push_back(
          text("{} holds shards that no index lists, so each is read as a file of its own, and some may be "
               "missing.",
               escaped(folder.string())));
    }
    for (const std::string& name : survey.files) {
      attempt(prefix + name, [&] {
        refuse_streams(folder / name);
        Document member =
            read_within(document_, [&](Document& part) { read_path(folder / name, part, &pool_); });
        note_member(folder / name, member);
        collection_.add(prefix + name, std::move(member));
      });
    }
  }

  void note_member(const fs::path& path, const Document& member) {
    document_.origin.members.push_back(path);
    document_.file_size += member.file_size;
    document_.inputs.insert(document_.inputs.end(), member.inputs.begin(), member.inputs.end());
    document_.parts.insert(document_.parts.end(), member.parts.begin(), member.parts.end());
    if (!member.is_sharded()) document_.parts.push_back(absolute_path(path));
    // The shards of a member have a pool of their own.
    if (member.is_sharded()) os::allow_open_files(document_.inputs.size());
  }

  [[nodiscard]] static bool is_stand_in(const fs::path& path) {
    if (file_kind(path) != FileKind::file) return false;
    const SourcePtr file = open_file(path);
    return is_failed_download(read_string(*file, 0, std::min<std::uint64_t>(file->size(), 512)));
  }

  void attempt(const std::string& name, const std::function<void()>& step) {
    if (++entries_ > kMaxMembers)
      fail_limit(document_.name, text("it has more than {}", counted(kMaxMembers, "file")));
    try {
      step();
    } catch (const Error& error) {
      if (!first_error_) first_error_ = std::current_exception();
      // A link to nothing is what an unfinished download leaves in the hub's cache.
      const bool is_damage = error.kind() == ErrorKind::damaged || error.system_code() == ENOENT ||
                             (error.kind() == ErrorKind::format && is_stand_in(top_ / name));
      if (is_damage) document_.origin.damage.push_back(error.cause());
      document_.unexamined.push_back(
          text("{} ({})", escaped(name), is_damage ? "damaged" : "it cannot be read"));
      document_.warnings.push_back(text("{} It is left out.", error.cause()));
    }
  }

  const fs::path& top_;
  Document& document_;
  Collection collection_;
  FilePool pool_;
  std::uint64_t entries_ = 0;
  std::exception_ptr first_error_;
};

}  // namespace

void read_folder(const fs::path& folder, Document& document) {
  Survey survey = survey_folder(folder);
  if (survey.is_ambiguous) {
    std::erase_if(survey.files, is_training_state);
    fail(ErrorKind::format,
         text("{} holds several variants of its weights: {}.", escaped(folder.string()),
              listed(printable(survey.files))),
         "Name the file of one of them.");
  }
  std::erase_if(survey.folders, [&](const std::string& name) {
    return !may_hold_checkpoints(folder / name, kMaxFolderDepth - 1);
  });
  if (survey.weights.empty() && survey.files.size() == 1 && survey.folders.empty() &&
      !is_numbered_shard(survey.files.front()))
    survey.weights = std::exchange(survey.files, {}).front();
  if (survey.weights.empty()) return FolderReader(folder, document).read(survey);

  read_weights(folder, survey.weights, document);
  document.origin.folder = absolute_path(folder);
  note_unread(survey, "", document);
  std::vector<std::string> rivals = survey.rivals;
  std::ranges::remove_copy_if(survey.files, std::back_inserter(rivals), is_training_state);
  warn_of_rivals(folder, survey, std::move(rivals), document);
  document.origin.companions = std::move(survey.files);
  std::ranges::move(survey.folders, std::back_inserter(document.origin.companions));
}

std::vector<std::string> for_each_checkpoint(const fs::path& top, const CheckpointVisitor& visitor) {
  std::vector<std::string> unexamined;
  bool has_any = false;
  const auto attempt = [&](const std::string& name, const std::function<void()>& step) {
    try {
      step();
    } catch (const Error& error) {
      has_any = true;
      visitor.unreadable(escaped((top / name).string()), error);
    }
  };
  const auto visit = [&](const fs::path& folder, const Survey& survey, const std::string& prefix) {
    for (const std::string& part : survey.unexamined)
      unexamined.push_back(escaped((folder / "").string()) + part);
    std::set<std::string> names(survey.files.begin(), survey.files.end());
    names.insert(survey.rivals.begin(), survey.rivals.end());
    if (!survey.weights.empty()) names.insert(survey.weights);
    for (const std::string& name : names) {
      attempt(prefix + name, [&] {
        refuse_streams(folder / name);
        Document document;
        name == survey.weights ? read_weights(folder, name, document) : read_path(folder / name, document);
        report_unopened_files(document);
        has_any = true;
        visitor.opened(document);
      });
    }
  };
  FolderWalk{visit, attempt, unexamined}.run(top, survey_folder(top));
  if (!has_any) fail_folder(top, unexamined);
  return unexamined;
}

Document open_whole_folder(const fs::path& folder) {
  Document document;
  FolderReader(folder, document).read(survey_folder(folder));
  report_unopened_files(document);
  return document;
}

}  // namespace ferry::detail
