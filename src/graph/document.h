// The centre of the library: every operation opens a Document, edits it, then writes or materialises it.
#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "graph/graph.h"
#include "io/blob.h"
#include "tensorferry/device.h"

namespace ferry::detail {

enum class Format : std::uint8_t {
  torch_zip,
  torch_legacy,
  torchscript,
  pickle,
  safetensors,
  hf_index,
  dcp,
  in_memory
};

/// As `ferry ls --json` prints it.
[[nodiscard]] std::string_view to_string(Format format);

struct Storage {
  Blob blob{};  ///< Little-endian bytes.
  Device device{};
  /// The device's backend has no storages (XLA), so PyTorch saves a CPU tensor and a call that moves it.
  bool saved_as_host_copy = false;
  /// PyTorch needs it on the CPU wherever its tensor is, as with the sizes of a nested tensor.
  bool host_only = false;
  /// A `place` rule chose its device, so no function is asked about it.
  bool placed = false;
  /// The storage that `blob` collects pieces of. Its checksum has to be verified in a pass of its own.
  StorageId gathered_from = kNoStorage;
  /// For a storage that is cast: set once reading it has turned a finite value into an infinity.
  std::shared_ptr<std::atomic<bool>> overflowed{};
};

/// A record of a zip file that is neither the pickle nor a storage.
struct Attachment {
  std::string name;
  Blob blob;
};

struct Document {
  std::string name;  ///< The file as messages name it, already escaped.
  Format format = Format::torch_zip;
  Graph graph;
  NodeId root = Graph::kNone;
  NodeId constants = kNoNode;     ///< TorchScript's second root, listed under `<constants>`.
  std::vector<Storage> storages;  ///< May include some that nothing uses any more.
  std::vector<Attachment> attachments;
  std::vector<std::pair<std::string, std::string>> metadata;  ///< Safetensors' `__metadata__`.
  std::vector<std::filesystem::path> parts;  ///< If sharded: the file that lists the shards, then those.
  bool has_checksums = false;
  std::uint64_t file_size = 0;
  std::uint64_t trailing_bytes = 0;  ///< After the checkpoint's end, such as a second save to the same file.

  [[nodiscard]] bool is_sharded() const { return !parts.empty(); }

  StorageId add_storage(Storage storage) {
    storages.push_back(std::move(storage));
    return static_cast<StorageId>(storages.size() - 1);
  }
};

/// Returns the storages that `storage` was gathered from, directly or not. Reading it checks none of their
/// checksums.
[[nodiscard]] std::vector<StorageId> gathered_inputs(const Document& document, StorageId storage);

/// Returns a warning if the file goes on after the checkpoint's end.
[[nodiscard]] std::vector<std::string> trailing_bytes_warnings(const Document& document);

}  // namespace ferry::detail
