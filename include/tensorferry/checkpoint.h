#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tensorferry/check.h"
#include "tensorferry/device_report.h"
#include "tensorferry/diff.h"
#include "tensorferry/edits.h"
#include "tensorferry/error.h"
#include "tensorferry/html.h"
#include "tensorferry/inventory.h"
#include "tensorferry/item.h"
#include "tensorferry/progress.h"
#include "tensorferry/reader.h"
#include "tensorferry/tree.h"

namespace ferry {

/// Names a format that can be written. Later releases may add formats.
enum class OutputFormat : std::uint8_t {
  torch,        ///< This is what `torch.save` writes.
  safetensors,  ///< This holds only a flat dict of dense tensors.
  pickle,       ///< This is what `pickle.dump` writes.
  joblib,       ///< This is what `joblib.dump` writes.
};

/// Returns the enumerator's name, such as "torch".
[[nodiscard]] std::string_view to_string(OutputFormat format);

/// Controls Checkpoint::save() and Checkpoint::save_to().
struct SaveOptions {
  /// By default a name that ends in `.safetensors` gives safetensors. Otherwise a joblib file stays one,
  /// unless the name has a torch ending such as `.pt`, and anything else becomes a torch zip file.
  std::optional<OutputFormat> format{};
  /// If true, save() waits until the file would survive a power cut. The write is atomic either way.
  bool durable = true;
  Progress progress{};  ///< This is called as the data is written.
  /// If this is set, save() writes shards with at most this many bytes of tensor data each, and an index that
  /// `transformers` loads. The path is then a folder, which is made if need be, or a name such as
  /// `out/model.safetensors` from which the files' names are made. The checkpoint has to be a flat dict of
  /// tensors.
  std::optional<std::uint64_t> max_shard_size{};
  /// A dry run plans the output, checks that it could be written and reports on it, but reads and writes no
  /// data.
  bool dry_run = false;
  /// If true, a torch zip output shares large unchanged storages with a torch zip input, where the file
  /// system has reflinks. They are not read, and so not verified, but they keep their checksums.
  bool reflink = false;
};

/// Says what a save wrote, or what a dry run would write.
struct SaveReport {
  std::uint64_t nbytes = 0;           ///< This is the size of the file, or of all the shards.
  std::vector<std::string> warnings;  ///< Each is a sentence, such as on what the format cannot record.
  OutputFormat format = OutputFormat::torch;  ///< This is the format that was chosen.
  std::filesystem::path
      path{};              ///< This names the file, or the shards' index. It is empty for a WriteFunction.
  std::size_t shards = 0;  ///< This is 0 for a single file.
  /// If true, the output is an archive like the input, and each checkpoint in it has kept its format.
  bool is_archive = false;
  std::uint64_t reflinked_nbytes = 0;  ///< This many bytes are shared with the input, and were not verified.
};

/// Says what Checkpoint::verify() found.
struct VerifyReport {
  /// Describes one damaged storage, or another damaged record of the file.
  struct Damage {
    std::vector<std::string> paths;  ///< These are the tensors whose values it affects, if any.
    std::string cause;               ///< This says what is wrong with the data.
  };

  bool has_checksums = false;        ///< If false, only the structure and the sizes could be checked.
  std::uint64_t nbytes = 0;          ///< This many bytes of tensor data were read.
  std::vector<Damage> damage;        ///< This is empty if no damage was found.
  std::uint64_t checked_nbytes = 0;  ///< This many of `nbytes` have a checksum.
  /// Each names a part of the input that was not checked, and says why.
  std::vector<std::string> unexamined{};
  /// These are the paths of the tensors of which the file holds only one rank's shard.
  std::vector<std::string> partial{};
};

/// Returns the object that `ferry verify --json` prints for a file called `name`.
[[nodiscard]] std::string to_json(const VerifyReport& report, std::string_view name);

/// A checkpoint is opened lazily: its structure is in memory, and its tensor data is read only when it is
/// needed. Nothing that the file names is ever run. Every failure of its own is a ferry::Error.
///
///     auto checkpoint = ferry::Checkpoint::open("model.ckpt");
///     checkpoint.edit({.drop = {"optimizer_states"}, .map = ferry::Device("cpu")});
///     checkpoint.save("deploy.ckpt");
///
/// Its const members and its items may be used from several threads at once. An edit that overlaps with any
/// other use throws ErrorKind::unsupported in whichever of the two came second. A moved-from checkpoint can
/// only be assigned to.
class Checkpoint {
 public:
  /// Opens any supported format, which it tells from the content. `path` may be an index of shards or a
  /// folder. A model's folder opens as its weights. If it also holds other checkpoints, as a trainer's does,
  /// then inventory(), device_report() and verify() cover those too, under their names, until it is edited.
  [[nodiscard]] static Checkpoint open(const std::filesystem::path& path);

  /// Opens the bytes of a single file without copying them. The checkpoint keeps `owner` alive. Without one,
  /// `bytes` must outlive the checkpoint and its items. Messages call it `name`.
  [[nodiscard]] static Checkpoint from_memory(std::span<const std::byte> bytes,
                                              std::string_view name = "the buffer",
                                              std::shared_ptr<const void> owner = {});

  /// Opens the bytes of a single file, and owns them.
  [[nodiscard]] static Checkpoint from_memory(std::vector<std::byte>&& bytes,
                                              std::string_view name = "the buffer");

  /// Opens a single file that `reader` supplies. Messages call it `name`.
  [[nodiscard]] static Checkpoint from_reader(std::shared_ptr<Reader> reader,
                                              std::string_view name = "the input");

  Checkpoint(Checkpoint&&) noexcept;
  Checkpoint& operator=(Checkpoint&&) noexcept;
  ~Checkpoint();

  /// Returns the name that messages use for the checkpoint, with control characters escaped.
  [[nodiscard]] const std::string& name() const;

  /// Returns the input's format as `ferry ls --json` prints it, or "in-memory" for a checkpoint that was
  /// built.
  [[nodiscard]] std::string_view format() const;

  /// Returns true if the input is an index or a folder, with its data in other files.
  [[nodiscard]] bool is_sharded() const;

  /// Returns a sentence on each problem that is not an error: parts of the input that were passed over, and
  /// values that a cast has turned into infinities in the data that was read so far.
  [[nodiscard]] std::vector<std::string> warnings() const;

  /// Returns the top-level value, which is usually a dict.
  [[nodiscard]] Item root() const;

  /// Returns the item at a path such as "state_dict/fc.weight". Throws ErrorKind::no_match.
  [[nodiscard]] Item operator[](std::string_view path) const { return root()[path]; }
  [[nodiscard]] Item operator[](std::integral auto index) const { return root()[index]; }
  /// Returns true if there is an item at `path`.
  [[nodiscard]] bool contains(std::string_view path) const { return root().contains(path); }

  /// Lists the tensors that `selectors` select, or all of them. It reads no tensor data.
  [[nodiscard]] Inventory inventory(const std::vector<std::string>& selectors = {}) const;

  /// Lists the same tensors, each with the Statistics of its values. Checksums are verified on the way.
  [[nodiscard]] Inventory statistics(const std::vector<std::string>& selectors = {},
                                     const Progress& progress = {}) const;

  /// Lists what it holds, tensors or not, with the size of each subtree. It reads no tensor data.
  [[nodiscard]] Tree tree(const TreeOptions& options = {}) const;

  /// Returns the devices that its tensors and stored `torch.device` values name, sorted.
  [[nodiscard]] std::vector<Device> devices() const;

  /// Says what is on which device, what is odd, and how to fix it. It reads no tensor data.
  [[nodiscard]] DeviceReport device_report() const;

  /// Writes the page of to_html() atomically, and returns the report that it shows. It never replaces the
  /// input, nor another file with content unless the name ends in `.html` or `.htm`.
  DeviceReport save_html(const std::filesystem::path& path) const;

  /// Changes the checkpoint in memory. After a failure it is unchanged.
  EditReport edit(const Edits& edits);

  /// Puts the frozen weights that Python's `exclude_frozen` left out in the place of their fingerprints, and
  /// returns their paths. Each is the tensor of `pretrained` that has the fingerprint, under any name and
  /// perhaps after a cast. Throws ErrorKind::mismatch if one is not found, and the checkpoint is then
  /// unchanged. As with edit(), only memory changes. The checkpoint keeps the files of `pretrained` open.
  std::vector<std::string> restore_frozen(
      const std::vector<std::reference_wrapper<const Checkpoint>>& pretrained, const Progress& progress = {});

  /// Writes atomically: `path` holds its old content or the whole new one. It may be the file that was
  /// opened, but not one part of a sharded input. Checksums of the input are verified on the way.
  SaveReport save(const std::filesystem::path& path, const SaveOptions& options = {}) const;

  /// Gives the bytes of one file to `writer`, by default in the torch format. After a failure, what the
  /// writer has received is incomplete.
  SaveReport save_to(const WriteFunction& writer, const SaveOptions& options = {}) const;

  /// Reads all tensor data of the input, and reports every damaged piece.
  [[nodiscard]] VerifyReport verify(const Progress& progress = {}) const;

  /// Applies the rules of `options`, as ferry::check() does to a path. For a checkpoint that was edited or
  /// built, `weights_only` judges the torch file that save() would write.
  [[nodiscard]] CheckReport check(const CheckOptions& options = {}) const;

  /// Compares this checkpoint, as `a`, with another of any format. Checksums are verified on the way.
  [[nodiscard]] Diff diff(const Checkpoint& b, const DiffOptions& options = {}) const;

 private:
  friend class detail::CheckpointState;

  explicit Checkpoint(std::shared_ptr<detail::CheckpointState> state);

  std::shared_ptr<detail::CheckpointState> state_;
};

}  // namespace ferry
