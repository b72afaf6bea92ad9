// Sorts the entries of one folder into its weights, their rivals and its other checkpoints.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace ferry::detail {

/// Each name is that of an entry of the folder. The shards that an index lists are left out.
struct Survey {
  std::string weights{};      ///< This opens the folder's own checkpoint. It is empty if there is none.
  bool is_ambiguous = false;  ///< If true, the folder has only variants of its weights, and several of them.
  std::vector<std::string> rivals{};   ///< These are other weights of the same model.
  std::vector<std::string> files{};    ///< These are the other checkpoints.
  std::vector<std::string> folders{};  ///< These may hold further checkpoints.
  std::vector<std::string>
      unexamined{};  ///< These are files in other formats, as Document::unexamined words them.
};

/// The weights are those that `from_pretrained` of transformers, diffusers or PEFT would take. Throws if the
/// folder is in a format that is not read.
[[nodiscard]] Survey survey_folder(const std::filesystem::path& folder);

/// Returns true for a name such as model-00001-of-00003.safetensors.
[[nodiscard]] bool is_numbered_shard(const std::string& name);

}  // namespace ferry::detail
