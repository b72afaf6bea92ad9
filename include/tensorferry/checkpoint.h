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

/// This namespace holds the whole API of tensorferry.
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
  /// This is the format to write. By default a name that ends in `.safetensors` gives safetensors. Otherwise
  /// a joblib file stays one, unless the name has a torch ending such as `.pt`, and anything else becomes a
  /// torch zip file.
  std::optional<OutputFormat> format{};
  /// If true, saving waits until the file would survive a power cut. The write is atomic either way.
  bool durable = true;
  Progress progress{};  ///< This is called as the data is written.
  /// If this is set, the output is shards with at most this many bytes of tensor data each, and an index that
  /// `transformers` loads. The path is then a folder, which is made if need be, or a name such as
  /// `out/model.safetensors` from which the files' names are made. The checkpoint has to be a flat dict of
  /// tensors.
  std::optional<std::uint64_t> max_shard_size{};
  /// A dry run plans the output, checks that it could be written and reports on it, but reads and writes no
  /// data.
  bool dry_run = false;
  /// If true, large unchanged storages are not copied from a torch zip input to a torch zip output. The two
  /// files share those blocks on disk instead, where the file system supports reflinks. Such storages are not
  /// read, and so not verified, but they keep their checksums.
  bool reflink = false;
};

/// Says what a save wrote, or what a dry run would write.
struct SaveReport {
  std::uint64_t nbytes = 0;           ///< This is the size of the file, or of all the shards.
  std::vector<std::string> warnings;  ///< Each is a sentence, such as one on what the format cannot record.
  OutputFormat format = OutputFormat::torch;  ///< This is the format that was chosen.
  /// This names the file, or the shards' index. It is empty after Checkpoint::save_to().
  std::filesystem::path path{};
  std::size_t shards = 0;  ///< This is the number of shards, or 0 for a single file.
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

/// Represents an open checkpoint, which you can browse, edit, compare and save. Its structure is in memory,
/// and its tensor data is read only when it is needed. Nothing that the file names is ever run. A failure
/// throws ferry::Error, unless it is an exception from one of your own callbacks.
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
  /// Opens a checkpoint in any supported format, which it detects from the content. `path` may also be an
  /// index of shards or a folder. A model's folder opens as its weights. If the folder also holds other
  /// checkpoints, as a trainer's does, then inventory(), device_report() and verify() cover those too, under
  /// their names, until the first edit.
  [[nodiscard]] static Checkpoint open(const std::filesystem::path& path);

  /// Opens the bytes of a single file without copying them. The checkpoint keeps `owner` alive. Without an
  /// owner, `bytes` must outlive the checkpoint and its items. `name` is what error messages call the input.
  [[nodiscard]] static Checkpoint from_memory(std::span<const std::byte> bytes,
                                              std::string_view name = "the buffer",
                                              std::shared_ptr<const void> owner = {});

  /// Opens the bytes of a single file, and takes ownership of them.
  [[nodiscard]] static Checkpoint from_memory(std::vector<std::byte>&& bytes,
                                              std::string_view name = "the buffer");

  /// Opens a single file whose bytes `reader` supplies. `name` is what error messages call the input.
  [[nodiscard]] static Checkpoint from_reader(std::shared_ptr<Reader> reader,
                                              std::string_view name = "the input");

  /// Takes over another checkpoint. A checkpoint cannot be copied.
  Checkpoint(Checkpoint&&) noexcept;
  /// Replaces this checkpoint with another.
  Checkpoint& operator=(Checkpoint&&) noexcept;
  /// Closes the input, unless an Item still uses it.
  ~Checkpoint();

  /// Returns the name that messages use for the checkpoint, with control characters escaped.
  [[nodiscard]] const std::string& name() const;

  /// Returns the input's format as `ferry ls --json` prints it, or "in-memory" for a checkpoint that was
  /// built.
  [[nodiscard]] std::string_view format() const;

  /// Returns true if the input is an index or a folder, with its data in other files.
  [[nodiscard]] bool is_sharded() const;

  /// Returns a sentence for each problem that is not an error. They name parts of the input that were
  /// skipped, and values that a cast has turned into infinities in the data that was read so far.
  [[nodiscard]] std::vector<std::string> warnings() const;

  /// Returns the top-level value, which is usually a dict.
  [[nodiscard]] Item root() const;

  /// Returns the item at a path such as "state_dict/fc.weight". Throws ErrorKind::no_match if there is none.
  [[nodiscard]] Item operator[](std::string_view path) const { return root()[path]; }
  /// Returns the item at a position of the top-level list, or under an integer key.
  [[nodiscard]] Item operator[](std::integral auto index) const { return root()[index]; }
  /// Returns true if there is an item at `path`.
  [[nodiscard]] bool contains(std::string_view path) const { return root().contains(path); }

  /// Lists the tensors that `selectors` select, or all of them. It reads no tensor data.
  [[nodiscard]] Inventory inventory(const std::vector<std::string>& selectors = {}) const;

  /// Lists tensors as inventory() does, and reads their data to give each one its Statistics. Checksums are
  /// verified as the data is read.
  [[nodiscard]] Inventory statistics(const std::vector<std::string>& selectors = {},
                                     const Progress& progress = {}) const;

  /// Lists all values of the checkpoint, tensors or not, with the size of each subtree. It reads no tensor
  /// data.
  [[nodiscard]] Tree tree(const TreeOptions& options = {}) const;

  /// Returns the devices that its tensors and stored `torch.device` values name, sorted.
  [[nodiscard]] std::vector<Device> devices() const;

  /// Reports which tensors are on which device, which ones are out of place, and the edits that would fix
  /// them. It reads no tensor data.
  [[nodiscard]] DeviceReport device_report() const;

  /// Writes the device report as an HTML page, atomically, and returns that report. It never replaces the
  /// input. It replaces another file that is not empty only if the name ends in `.html` or `.htm`.
  DeviceReport save_html(const std::filesystem::path& path) const;

  /// Changes the checkpoint in memory, and reports what changed. Call save() to write the result. After a
  /// failure the checkpoint is unchanged.
  EditReport edit(const Edits& edits);

  /// Puts back the frozen weights that Python's `exclude_frozen` left out, and returns their paths.
  ///
  /// The file holds a fingerprint of each such weight. This looks in the `pretrained` checkpoints for the
  /// tensor with that fingerprint, under any name and perhaps after a cast. If one is not found, it throws
  /// ErrorKind::mismatch and the checkpoint is unchanged. As with edit(), only memory changes. The checkpoint
  /// keeps the files of `pretrained` open.
  std::vector<std::string> restore_frozen(
      const std::vector<std::reference_wrapper<const Checkpoint>>& pretrained, const Progress& progress = {});

  /// Writes the checkpoint atomically, so that `path` holds either its old content or the whole new one.
  /// `path` may be the file that was opened, but not one part of a sharded input. The input's checksums are
  /// verified as its data is read.
  SaveReport save(const std::filesystem::path& path, const SaveOptions& options = {}) const;

  /// Gives the bytes of one file to `writer`, by default in the torch format. After a failure, what the
  /// writer has received is incomplete.
  SaveReport save_to(const WriteFunction& writer, const SaveOptions& options = {}) const;

  /// Reads all tensor data of the input, and reports every damaged piece.
  [[nodiscard]] VerifyReport verify(const Progress& progress = {}) const;

  /// Applies the rules of `options`, as ferry::check() does to a path. For a checkpoint that was edited or
  /// built, `weights_only` judges the torch file that save() would write.
  [[nodiscard]] CheckReport check(const CheckOptions& options = {}) const;

  /// Compares this checkpoint with `b`, which may have another format. The result calls this one `a`.
  /// Checksums are verified as the data is read.
  [[nodiscard]] Diff diff(const Checkpoint& b, const DiffOptions& options = {}) const;

 private:
  friend class detail::CheckpointState;

  explicit Checkpoint(std::shared_ptr<detail::CheckpointState> state);

  std::shared_ptr<detail::CheckpointState> state_;
};

}  // namespace ferry
