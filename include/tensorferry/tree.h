#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "tensorferry/item.h"

namespace ferry {

/// Controls Checkpoint::tree().
struct TreeOptions {
  /// If this is not empty, the tree starts at what these selectors select.
  std::vector<std::string> selectors{};
  /// The tree goes this many levels down. By default it goes as deep as about a hundred rows allow.
  std::optional<std::size_t> depth{};
  bool all = false;  ///< If true, long containers are listed in full, and `depth` has no default limit.
};

/// Describes one value of a checkpoint, and sums up what lies below it.
struct TreeRow {
  /// This type holds a plain value or a numpy scalar. A device, and an integer beyond 64 bits, are held as
  /// text. Anything else is std::monostate.
  using Value = std::variant<std::monostate, bool, std::int64_t, double, std::string>;

  std::string path;       ///< This is the value's path.
  std::string key;        ///< This is the last segment of the path, or all of it where the tree starts.
  std::size_t level = 0;  ///< This is 0 where the tree starts. A row's children follow it, one level down.
  ItemKind kind = ItemKind::none;  ///< This is its kind, as Item::kind() gives it.
  std::string type_name;           ///< This is its Python type, as Item::type_name() gives it.
  std::string summary;             ///< This describes it in one short line, which is safe to print.
  Value value{};                   ///< This is the value itself, if it is a plain one.
  std::size_t tensors = 0;         ///< This many tensors lie at or below the path.
  std::uint64_t nbytes = 0;        ///< This is the size of their storages, each counted once.
  std::uint64_t other_nbytes = 0;  ///< This is the size of the data outside tensors at or below the path.
  std::size_t omitted = 0;         ///< This many of its children have no row.
  /// If the checkpoint holds the same container object at an earlier path, this is that path. Its contents
  /// are listed and counted there.
  std::optional<std::string> same_as{};
};

/// Lists what a checkpoint holds, tensors or not, depth first. `ferry show` prints it.
struct Tree {
  std::string name;             ///< This is Checkpoint::name().
  std::string format;           ///< This is Checkpoint::format().
  std::vector<TreeRow> rows{};  ///< There is one row for each value that is listed.
  /// Each names a part of the input that was not read, and says why.
  std::vector<std::string> unexamined{};
};

/// Returns what `ferry show` prints. `colour` adds the escape codes for a terminal.
[[nodiscard]] std::string to_text(const Tree& tree, bool colour = false);

/// Returns the document that `ferry show --json` prints.
[[nodiscard]] std::string to_json(const Tree& tree);

}  // namespace ferry
