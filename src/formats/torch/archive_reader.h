// Reads the pickles of one of PyTorch's zip files, and joins them with the records of their storages.
#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/flat_map.h"
#include "codec/pickle_reader.h"
#include "codec/zip_reader.h"
#include "graph/document.h"

namespace ferry::detail {

inline constexpr std::size_t kLongestRecordName = 4096;

/// Returns true for a record that macOS adds to the folders that it zips.
[[nodiscard]] bool is_macos_metadata(std::string_view name);

/// Returns the limits for a record that holds a pickle.
[[nodiscard]] PickleLimits limits_of(const ZipEntry& record);

class ArchiveReader {
 public:
  /// Records are named from `folder` on, which is empty or ends in a slash. The arguments must outlive it.
  ArchiveReader(const ZipReader& zip, std::string_view folder, Document& document);

  /// Returns null if the folder has no such record.
  [[nodiscard]] const ZipEntry* find(std::string_view name) const;

  /// Returns the storage whose bytes a record of the zip file holds, or kNoStorage.
  [[nodiscard]] StorageId storage_in(const ZipEntry& record) const { return storages_[index_of(record)]; }

  /// Returns true if the archive's elements are big-endian.
  [[nodiscard]] bool is_big_endian() const { return big_endian_; }

  /// Returns the bytes of a record that holds a pickle, if it is within the limits.
  [[nodiscard]] std::string pickle_in(const ZipEntry& record) const;

  /// Does the same, but only verifies a large record, which stays on the disk. One that is remote or
  /// compressed is first copied to a temporary file.
  [[nodiscard]] SourcePtr open_pickle(const ZipEntry& record) const;

  /// Gives the storages from node `first` on their data, which is the records in the folder `data`, and lifts
  /// the tensors. Two pickles that name one record share its storage.
  void attach_storages(NodeId first, std::string_view data);

  /// Throws, naming the tensors, if the record of a storage was missing or short.
  void require_complete() const;

 private:
  [[nodiscard]] std::size_t index_of(const ZipEntry& record) const {
    return static_cast<std::size_t>(&record - zip_.entries().data());
  }
  void check_inflation(const ZipEntry& record) const;
  void swap_bytes(NodeId first);

  const ZipReader& zip_;
  Document& document_;
  FlatMap<std::string_view, const ZipEntry*> records_;
  std::vector<StorageId> storages_;  ///< This has an item for each of the zip file's entries.
  std::vector<std::pair<StorageId, std::string>> missing_;
  bool big_endian_ = false;
};

}  // namespace ferry::detail
