// Lets the ranks of a process group write one ordinary file together. The caller carries the messages.
//
//   1. The first rank plans the file from a document in which the shared tensors have no data. It creates
//      the file, at its full size, under a hidden name that every rank has been told.
//   2. Each rank opens that file, which proves that it shares the folder. It writes its shards, flushes them
//      and reports its terms of their checksums.
//   3. Once every rank has reported, the first one adds up the checksums, writes everything else, flushes
//      the file and renames it over the target.
//
// Only step 3 touches the target, and it starts only if the reports cover every byte of every tensor. So
// whichever rank fails or dies, the target holds the whole old content or the whole new content. Any rank may
// remove the hidden file at any time, which makes the rename fail if it has not happened yet.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "formats/formats.h"
#include "io/shards/shard.h"

namespace ferry::detail {

/// Names the file on one rank. Ranks may reach the same folder by different paths.
struct SharedTarget {
  std::filesystem::path path;
  std::string hidden_name;  ///< It comes from os::hidden_name() on the first rank.
  bool durable = true;
};

/// Adds the storage of a shared tensor to the first rank's document.
[[nodiscard]] StorageId add_shared_storage(Document& document, std::uint64_t size);

/// Does steps 1 and 3. If it is destroyed before commit(), it removes the hidden file.
class SharedSave {
 public:
  /// `shared` come from add_shared_storage(), and a tensor's number is its position there. The document must
  /// outlive the save.
  SharedSave(const Document& document, std::span<const StorageId> shared, SharedTarget target);

  /// Returns where each shared tensor starts in the file.
  [[nodiscard]] const std::vector<std::uint64_t>& offsets() const { return offsets_; }

  /// Takes what write_own_shards() returned on every rank. Returns the numbers of the tensors of which some
  /// copy differs from the stored one.
  [[nodiscard]] std::vector<std::uint32_t> add_reports(std::span<const std::string_view> reports);

  /// Finishes the file, and returns the warnings of the save.
  [[nodiscard]] std::vector<std::string> commit(const Progress& progress = {});

 private:
  const Document* document_;
  SharedTarget target_;
  OutputFormat format_;
  OutputPlan plan_;
  std::vector<std::optional<std::size_t>> blobs_;  ///< Each shared tensor's blob in the layout.
  std::vector<std::uint64_t> offsets_;
  std::vector<std::optional<std::uint32_t>> crcs_;  ///< Each blob's checksum, once it has been written.
  std::unique_ptr<os::OutputFile> output_;
};

/// Describes one rank's shard of a shared tensor.
struct OwnShard {
  std::uint32_t number = 0;
  std::uint64_t offset = 0;  ///< It comes from SharedSave::offsets().
  std::vector<std::int64_t> whole_shape;
  std::vector<MeshPlacement> placements;
  /// Ranks outside the stored tensor's mesh may hold copies of their own, which are compared with it and not
  /// written. This is then the first rank of the copy's mesh.
  std::optional<std::uint32_t> copy;
};

/// Does step 2, and returns the report. The root of `values` is a list that has a dense tensor for each
/// shard. Of the ranks that hold the same shard, only one writes it.
[[nodiscard]] std::string write_own_shards(const Document& values, std::span<const OwnShard> shards,
                                           const SharedTarget& target, const Progress& progress = {});

/// Removes the hidden file, if it is still there and this rank can reach it.
void abandon_shared_save(const SharedTarget& target) noexcept;

}  // namespace ferry::detail
