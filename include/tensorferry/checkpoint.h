#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tensorferry/edits.h"
#include "tensorferry/error.h"
#include "tensorferry/inventory.h"
#include "tensorferry/progress.h"

namespace ferry {

namespace detail {
struct Document;
}

/// Later releases may add formats.
enum class OutputFormat : std::uint8_t { torch, safetensors };

struct SaveOptions {
  /// By default a name that ends in `.safetensors` gives safetensors, and any other a torch zip file.
  std::optional<OutputFormat> format{};
  /// Wait until the file would survive a power cut. The write is atomic either way.
  bool durable = true;
  Progress progress{};
};

struct SaveReport {
  std::uint64_t nbytes = 0;           ///< The size of the file.
  std::vector<std::string> warnings;  ///< Whole sentences on what the output format cannot record.
};

struct VerifyReport {
  struct Damage {
    std::vector<std::string> paths;  ///< The tensors whose values it affects, if any.
    std::string cause;
  };

  bool has_checksums = false;  ///< If not, only the structure and the sizes could be checked.
  std::uint64_t nbytes = 0;    ///< Tensor data read.
  std::vector<Damage> damage;
};

/// A checkpoint file, opened lazily: its structure is in memory and its tensor data stays on disk until
/// it is saved or verified. Nothing that the file names is ever run. Every failure is a ferry::Error.
///
///     auto checkpoint = ferry::Checkpoint::open("model.ckpt");
///     checkpoint.edit({.drop = {"optimizer_states"}, .map = ferry::Device("cpu")});
///     checkpoint.save("deploy.ckpt");
class Checkpoint {
 public:
  /// Opens any supported format, which it tells from the content.
  [[nodiscard]] static Checkpoint open(const std::filesystem::path& path);

  Checkpoint(Checkpoint&&) noexcept;
  Checkpoint& operator=(Checkpoint&&) noexcept;
  ~Checkpoint();

  /// The tensors that `selectors` select, or all of them. Reads no tensor data.
  [[nodiscard]] Inventory inventory(const std::vector<std::string>& selectors = {}) const;

  /// Changes the checkpoint in memory. After a failure it is unchanged.
  EditReport edit(const Edits& edits);

  /// Writes atomically: `path` holds its old content or the whole new one, and may be the file that was
  /// opened. Checksums of the input are verified on the way.
  SaveReport save(const std::filesystem::path& path, const SaveOptions& options = {}) const;

  /// Reads all tensor data and reports every damaged piece.
  [[nodiscard]] VerifyReport verify(const Progress& progress = {}) const;

 private:
  explicit Checkpoint(std::unique_ptr<detail::Document> document);

  std::unique_ptr<detail::Document> document_;
};

}  // namespace ferry
