// A Document is a checkpoint in memory. Every operation opens one, may edit it, and then writes it or builds
// live objects from it.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "graph/graph.h"
#include "io/blob.h"
#include "io/compression.h"
#include "tensorferry/device.h"

namespace ferry::detail {

enum class Format : std::uint8_t {
  torch_zip,
  torch_legacy,
  torchscript,
  pt2,
  pickle,
  safetensors,
  hf_index,
  dcp,
  joblib,
  collection,  ///< A folder or an archive of several checkpoints, which is a dict by their names.
  in_memory
};

/// Returns the format's name as `ferry ls --json` prints it.
[[nodiscard]] std::string_view to_string(Format format);

struct Storage {
  Blob blob{};  ///< The bytes are little-endian.
  Device device{};
  /// If true, the device's backend has no storages (XLA), so PyTorch saves a CPU tensor and a call that moves
  /// it.
  bool saved_as_host_copy = false;
  /// If true, PyTorch needs it on the CPU wherever its tensor is, as with the sizes of a nested tensor.
  bool host_only = false;
  /// If true, a `place` rule chose its device, so a `map_location` function is not called for it.
  bool placed = false;
  /// If true, it comes from a zip file that records no byte order, and is taken to be little-endian.
  bool lacks_byte_order = false;
  /// Before PyTorch 0.4, a storage could be a range of another, which is then this one.
  StorageId part_of = kNoStorage;
  /// If `blob` gathers pieces of another storage, this is that storage. Its checksum has to be verified in a
  /// separate pass.
  StorageId gathered_from = kNoStorage;
  /// A storage that is cast has this flag, which is set once a read turns a finite value into an infinity.
  std::shared_ptr<std::atomic<bool>> overflowed{};
};

/// Holds a record of a zip file that is neither the pickle nor a storage.
struct Attachment {
  std::string name;
  Blob blob;
};

/// Holds PyTorch's settings for the zip files that it writes.
struct ZipStyle {
  std::uint16_t alignment = 64;  ///< The data of each record starts at a multiple of this.
  bool checksums = true;
};

struct Document;

/// Holds the bytes of a Kind::file node.
struct NestedFile {
  SourcePtr bytes;
  /// If they were opened as a file, this describes it, except for the graph and the storages.
  std::shared_ptr<const Document> opened{};
  /// This tells whether an edit has changed its objects since then.
  std::shared_ptr<const std::string> snapshot{};
};

/// Describes bytes that look like a file, but were left as they are.
struct UnopenedFile {
  NodeId node;
  std::string reason;
  bool is_damaged;  ///< If true, PyTorch wrote them, and could not read them either.
};

/// Counts what the limits on files within files apply to.
struct Nesting {
  std::uint64_t depth = 0;
  std::uint64_t files = 0;
  std::uint64_t held_bytes = 0;       ///< The strings and bytes of those files take this much memory.
  std::uint64_t compressed_size = 0;  ///< This is set while the content of a compressed file is read.
  std::vector<UnopenedFile> unopened{};
};

struct Archive;

/// Says where the checkpoint was found, if that is more than a plain file.
struct Origin {
  std::filesystem::path file{};    ///< This is the file that was opened by its path, or chosen in `folder`.
  std::filesystem::path folder{};  ///< This is set if a folder was opened.
  /// These checkpoints of the folder were not read, since they are not its weights.
  std::vector<std::string> companions{};
  /// If a folder was read as a whole, each of these paths opens one of its checkpoints.
  std::vector<std::filesystem::path> members{};
  std::shared_ptr<const Archive> archive{};  ///< This is set if the file is an archive of checkpoints.
  Compression compression = Compression::none;
  /// Each says what is wrong with a checkpoint in a folder or held as bytes, which was left out for that
  /// reason.
  std::vector<std::string> damage{};
};

/// A section is a further root, which is listed under a special name such as `<constants>`.
struct RootSection {
  std::string_view name;  ///< It refers to a string literal.
  NodeId node;            ///< It is a container.
};

/// Lists what a file's pickles use, which decides whether a restricted unpickler takes them.
struct PickleVocabulary {
  std::array<bool, 256> opcodes{};
  std::set<std::string, std::less<>> globals{};  ///< Each is "module\nname".
  bool is_legacy = false;     ///< If true, one of them is in the format of PyTorch 1.5 and earlier.
  bool is_misplaced = false;  ///< If true, one of them is in a zip file that PyTorch's reader refuses.

  void merge(const PickleVocabulary& other);
};

struct Program;

struct Document {
  std::string name;  ///< Messages use this name for the file. It is already escaped.
  Format format = Format::torch_zip;
  Graph graph;
  NodeId root = Graph::kNone;
  std::vector<RootSection> sections{};
  std::shared_ptr<Program>
      program{};                  ///< This is set while the document is TorchScript or an exported program.
  std::vector<Storage> storages;  ///< Some of these may no longer be used.
  std::vector<Attachment> attachments;
  ZipStyle zip_style{};  ///< This applies if it is written as a torch zip file.
  std::vector<std::pair<std::string, std::string>> metadata;  ///< This is safetensors' `__metadata__`.
  /// A sharded checkpoint has the file that lists its shards here, followed by the shards.
  std::vector<std::filesystem::path> parts;
  std::vector<SourcePtr> inputs{};  ///< The files that its data is read from, whole.
  bool has_checksums = false;
  std::uint64_t file_size = 0;
  /// This many bytes follow the checkpoint's end, perhaps from a second save to the same file.
  std::uint64_t trailing_bytes = 0;
  /// Each names a part of the input that was not read, and says why, as in "a.onnx (an ONNX model)".
  std::vector<std::string> unexamined{};
  std::vector<NestedFile> nested{};
  Nesting nesting{};
  PickleVocabulary vocabulary{};  ///< This describes the input, without the files that it holds as bytes.
  Origin origin{};
  bool sent_to_accelerator = false;     ///< If true, the user has moved tensors to one since it was opened.
  std::vector<std::string> warnings{};  ///< These sentences are for whoever opens it.

  [[nodiscard]] bool is_sharded() const { return !parts.empty(); }

  StorageId add_storage(Storage storage) {
    storages.push_back(std::move(storage));
    return static_cast<StorageId>(storages.size() - 1);
  }
};

/// Returns the storages that `storage` was gathered from, directly or not. Reading it checks none of their
/// checksums.
[[nodiscard]] std::vector<StorageId> gathered_inputs(const Document& document, StorageId storage);

/// Returns the parts of the input that no operation looks at, as `Document::unexamined` words them.
[[nodiscard]] std::vector<std::string> unexamined_parts(const Document& document);

/// Returns the document's own warnings, and one if the file goes on after the checkpoint's end.
[[nodiscard]] std::vector<std::string> input_warnings(const Document& document);

}  // namespace ferry::detail
