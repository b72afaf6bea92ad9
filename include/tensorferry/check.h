#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "tensorferry/device.h"
#include "tensorferry/progress.h"

namespace ferry {

/// Chooses the rules of a check. A file always has to be readable, and to match its checksums.
struct CheckOptions {
  /// If there are any, every tensor and every stored `torch.device`, in code too, has to be on one of these.
  /// A device without an index matches every index.
  std::vector<Device> only{};
  bool no_strays = false;     ///< If true, no tensor may be away from the weights that it belongs with.
  bool finite = false;        ///< If true, no tensor or numpy array may hold a NaN or an infinity.
  bool weights_only = false;  ///< If true, stock `torch.load(weights_only=True)` has to accept the file.
  /// What these selectors select is exempt from `only`, `no_strays` and `finite`.
  std::vector<std::string> ignore{};
  Progress progress{};  ///< This is called as the data of each file is read.
};

/// Names a rule of a check. Later releases may add rules.
enum class CheckRule : std::uint8_t { readable, checksums, only, no_strays, finite, weights_only };

/// Returns the enumerator's name, such as "no_strays".
[[nodiscard]] std::string_view to_string(CheckRule rule);

/// Says which files break which rules. `ferry check` prints it.
struct CheckReport {
  /// Describes one place where a file breaks a rule.
  struct Violation {
    CheckRule rule = CheckRule::readable;
    std::string path;   ///< This is empty if it concerns the file as a whole.
    std::string cause;  ///< This says what is wrong there.
  };
  /// Describes one checkpoint, with all its shards.
  struct File {
    std::string name;
    std::string format{};  ///< This is empty if the file cannot be read.
    std::size_t tensors = 0;
    std::uint64_t nbytes = 0;       ///< This is the size of its storages.
    std::vector<Device> devices{};  ///< Its tensors and stored `torch.device` values name these.
    bool has_checksums = false;     ///< If false, damage to some of its values would go unnoticed.
    std::vector<Violation> violations{};
    std::vector<std::string> classes{};  ///< These classes and functions break CheckRule::weights_only.
    /// Each names a part of the file that the rules were not applied to, and says why.
    std::vector<std::string> unexamined{};
  };

  std::vector<File> files{};
  /// Each names something in a folder that was not checked, such as a model in another format.
  std::vector<std::string> unexamined{};

  /// Returns true if no file has a violation.
  [[nodiscard]] bool passed() const;
};

/// Checks a file, or each checkpoint in and below a folder. One that cannot be opened breaks
/// CheckRule::readable, and stops nothing. Throws ErrorKind::argument for a malformed selector.
[[nodiscard]] CheckReport check(const std::filesystem::path& path, const CheckOptions& options = {});

/// Returns what `ferry check` prints.
[[nodiscard]] std::string to_text(const CheckReport& report, bool colour = false);

/// Returns the document that `ferry check --json` prints.
[[nodiscard]] std::string to_json(const CheckReport& report);

}  // namespace ferry
