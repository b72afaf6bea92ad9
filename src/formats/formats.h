// Opens a checkpoint in whichever format its content shows, and plans an output in a chosen format.
#pragma once

#include <filesystem>
#include <functional>
#include <set>
#include <string>
#include <vector>

#include "codec/pickle_writer.h"
#include "graph/document.h"
#include "io/layout.h"
#include "io/sources/file_pool.h"
#include "tensorferry/checkpoint.h"

namespace ferry::detail {

/// `path` may also be an index of shards or a folder.
[[nodiscard]] Document open_document(const std::filesystem::path& path);
[[nodiscard]] Document open_document(const SourcePtr& source);

/// Reads a file or an index of shards into a document that describes nothing yet. A caller that reads many
/// files passes a pool to open them in.
void read_path(const std::filesystem::path& path, Document& document, const FilePool* pool = nullptr);

/// Reads one file in the same way. Messages call it `name`.
void read_file(const SourcePtr& source, std::string name, Document& document);

/// Returns true if `head` starts a file that read_file() would try to read.
[[nodiscard]] bool is_known_format(std::string_view head);

/// Lets `read` fill a new document whose nodes and storages are added to those of `outer`, and returns the
/// rest of it.
[[nodiscard]] Document read_within(Document& outer, const std::function<void(Document&)>& read);

/// Adds the objects of one shard to `document`, and returns their root.
[[nodiscard]] NodeId read_part(const SourcePtr& source, Document& document);

/// Describes an output file. Its whole layout is decided before any tensor data is read.
struct OutputPlan {
  Layout layout;
  PickleCounts pickle{};  ///< This describes the pickle of the document's objects, if the format has one.
  std::vector<StorageId> blob_storages;  ///< This gives each blob's storage, or kNoStorage.
  std::vector<StorageId> read_in_part;   ///< The write itself cannot verify these storages' checksums.
  std::set<std::string> keys_left_out;   ///< These keys are left out, as safetensors stores a tie once.
  std::vector<std::string> warnings;
};

/// Says whether an output is laid out so that it can share blocks with its input.
enum class Reflinks : std::uint8_t { no, yes };

/// Throws ErrorKind::unsupported if `format` cannot hold the document, or the document cannot be rewritten.
[[nodiscard]] OutputPlan plan_output(const Document& document, OutputFormat format,
                                     Reflinks reflinks = Reflinks::no);

/// Returns safetensors for a name that ends in `.safetensors`, and the torch format for any other.
[[nodiscard]] OutputFormat format_for_name(const std::filesystem::path& path);

/// Returns the output format that keeps the document the kind of file that it was.
[[nodiscard]] OutputFormat own_format(const Document& document);

/// Returns the format in which the document is saved to `path` if the caller chooses none.
[[nodiscard]] OutputFormat default_format(const Document& document, const std::filesystem::path& path);

}  // namespace ferry::detail
