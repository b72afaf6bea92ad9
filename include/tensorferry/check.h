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
  /// If this is not empty, every tensor and every stored `torch.device` has to be on one of these devices,
  /// and so do the devices in a program's code. A device without an index matches every index.
  std::vector<Device> only{};
  /// If true, no tensor may be on another device than the weights that it belongs with.
  bool no_strays = false;
  bool finite = false;        ///< If true, no tensor or numpy array may hold a NaN or an infinity.
  bool weights_only = false;  ///< If true, stock `torch.load(weights_only=True)` has to accept the file.
  /// What these selectors select is exempt from `only`, `no_strays` and `finite`.
  std::vector<std::string> ignore{};
  Progress progress{};  ///< This is called as the data of each file is read.
};

/// Names a rule of a check. Later releases may add rules.
enum class CheckRule : std::uint8_t {
  readable,      ///< The file has to open as a checkpoint.
  checksums,     ///< Its data has to match its checksums.
  only,          ///< This is the rule of CheckOptions::only.
  no_strays,     ///< This is the rule of CheckOptions::no_strays.
  finite,        ///< This is the rule of CheckOptions::finite.
  weights_only,  ///< This is the rule of CheckOptions::weights_only.
};

/// Returns the enumerator's name, such as "no_strays".
[[nodiscard]] std::string_view to_string(CheckRule rule);

/// Says which files break which rules. `ferry check` prints it.
struct CheckReport {
  /// Describes one place where a file breaks a rule.
  struct Violation {
    CheckRule rule = CheckRule::readable;  ///< This is the rule that is broken.
    std::string path;   ///< This is the path of the value, or empty for the file as a whole.
    std::string cause;  ///< This says what is wrong there.
  };
  /// Describes one checkpoint, with all its shards.
  struct File {
    std::string name;                     ///< This is the name of the file.
    std::string format{};                 ///< This is the file's format, or empty if the file cannot be read.
    std::size_t tensors = 0;              ///< This is the number of its tensors.
    std::uint64_t nbytes = 0;             ///< This is the size of its storages.
    std::vector<Device> devices{};        ///< Its tensors and stored `torch.device` values name these.
    bool has_checksums = false;           ///< If false, damage to some of its values would go unnoticed.
    std::vector<Violation> violations{};  ///< These are the places where it breaks a rule.
    std::vector<std::string> classes{};   ///< These classes and functions break CheckRule::weights_only.
    /// Each names a part of the file that the rules were not applied to, and says why.
    std::vector<std::string> unexamined{};
  };

  std::vector<File> files{};  ///< There is one entry for each checkpoint that was checked.
  /// Each names something in a folder that was not checked, such as a model in another format.
  std::vector<std::string> unexamined{};

  /// Returns true if no file has a violation.
  [[nodiscard]] bool passed() const;
};

/// Checks a file, or each checkpoint in a folder and its subfolders. A file that cannot be opened is reported
/// as breaking CheckRule::readable, and the others are still checked. Throws ErrorKind::argument for a
/// malformed selector.
[[nodiscard]] CheckReport check(const std::filesystem::path& path, const CheckOptions& options = {});

/// Returns what `ferry check` prints. `colour` adds the escape codes for a terminal.
[[nodiscard]] std::string to_text(const CheckReport& report, bool colour = false);

/// Returns the document that `ferry check --json` prints.
[[nodiscard]] std::string to_json(const CheckReport& report);

}  // namespace ferry
