// Reads one rank's shards of a document's dense tensors, and no more.
//
// A rank alone cannot check a record of which it reads only a part. The ranks that read the other parts can
// do so together, by sending report() to one of them, which calls check_shard_reports().
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "graph/document.h"
#include "io/shards/shard_source.h"
#include "io/transfer/staged_reader.h"

namespace ferry::detail {

struct WantedShard {
  NodeId tensor = kNoNode;
  std::vector<MeshPlacement> placements;
  /// The ranks that fill one tensor together have the same numbers here, and all others have different ones.
  std::uint32_t mesh = 0;
  std::uint32_t target = 0;
};

class ShardReader {
 public:
  /// These are positions in the `wanted` that the reader was made with.
  using Indices = std::span<const std::size_t>;

  /// The document must outlive the reader.
  ShardReader(const Document& document, std::vector<WantedShard> wanted);

  [[nodiscard]] const Document& document() const { return *document_; }
  [[nodiscard]] std::vector<StorageId> storages(Indices indices) const;

  /// Throws ErrorKind::damaged unless the tensors that this rank wants whole match their checksums.
  void verify_whole_tensors(const Progress& progress = {}) const;

  /// Reads each shard's elements, in row-major order, to its destination. Each shard may be read once, by
  /// this or through staged(). A record that is read whole is verified on the way.
  void read(Indices indices, std::span<std::byte* const> destinations, const Progress& progress = {}) const;
  [[nodiscard]] StagedReader staged(Indices indices) const { return {blobs(indices), true}; }

  /// Throws if an input file has been written to since the reader was made.
  void require_unchanged_input() const;

  /// Returns this rank's terms of the other records' checksums, once every shard has been read. Where a
  /// tensor's values are not simply its record's bytes, this reads the rank's share of that record.
  [[nodiscard]] std::string report(const Progress& progress = {}) const;

 private:
  struct Part {
    WantedShard wanted;
    StorageId storage;
    Shard shard;
    Blob blob;
    bool is_record;  ///< If true, the tensor's row-major bytes are exactly those that its record stores.
    std::shared_ptr<const ShardSource> source{};  ///< It is null if the shard is empty or the whole tensor.
  };

  [[nodiscard]] std::vector<Blob> blobs(Indices indices) const;

  const Document* document_;
  std::vector<Part> parts_;
  std::vector<os::FileStamp> stamps_;
};

/// Throws ErrorKind::damaged unless the reports of all ranks add up to the document's checksums.
void check_shard_reports(const Document& document, std::span<const std::string_view> reports);

/// Returns a number by which ranks can tell that they have not opened the same content. It depends on the
/// sizes and the recorded checksums of the storages.
[[nodiscard]] std::uint32_t content_number(const Document& document);

}  // namespace ferry::detail
