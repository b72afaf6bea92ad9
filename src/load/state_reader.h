// Streams a state dict into tensors that already exist.
//
// A front end first matches the module's keys and verifies the checksums, neither of which changes the
// module. Only then does it read the values, either straight into host memory or through a staging buffer.
// Values that are more than plain elements have to be built as objects instead: see narrow().
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "io/transfer/staged_reader.h"
#include "load/state_match.h"
#include "os/os.h"

namespace ferry::detail {

/// Returns the stamps that the document's files have now.
[[nodiscard]] std::vector<os::FileStamp> input_stamps(const Document& document);

/// Throws ErrorKind::damaged if one of those files has been written to since `stamps` were taken.
void require_same_stamps(const Document& document, const std::vector<os::FileStamp>& stamps);

class StateReader {
 public:
  /// These are positions in the `slots` that the reader was made with.
  using Indices = std::span<const std::size_t>;

  /// Calls match_state(), and throws as that does. The document must outlive the reader.
  StateReader(Document& document, std::vector<StateSlot> slots, bool strict, const StateOrigin& origin,
              ApiLanguage language);

  [[nodiscard]] const Document& document() const { return *document_; }
  [[nodiscard]] const StateMatch& match() const { return match_; }

  /// Returns the slot's value if it is a dense tensor whose elements can be streamed, and otherwise null.
  [[nodiscard]] const Tensor* streamable(std::size_t index) const;

  // The next five functions take only slots that are streamable.

  /// Returns the storage of each slot.
  [[nodiscard]] std::vector<StorageId> storages(Indices indices) const;

  /// Throws ErrorKind::damaged unless the slots' storages match their checksums.
  void verify(Indices indices, const Progress& progress = {}) const;

  /// Serves in place of verify() for slots that go to new memory, where damage can spoil nothing. Their
  /// checksums are verified as they are read, which saves a pass. Only views are verified now.
  void verify_on_reading(Indices indices, const Progress& progress = {});

  /// Reads each slot's elements, in row-major order, to its destination.
  void read(Indices indices, std::span<std::byte* const> destinations, const Progress& progress = {}) const;

  /// Returns a reader of the same bytes as read(), with one blob for each slot.
  [[nodiscard]] StagedReader staged(Indices indices) const;

  /// Throws if an input file has been written to since the reader was made. The values are verified in one
  /// pass and streamed in another, so a caller asks this once it has streamed them.
  void require_unchanged_input() const;

  /// Replaces the document's root with a state dict of only these slots and these unexpected keys, so that
  /// building the document builds no more than them. The other slots can still be streamed.
  void narrow(Indices indices, std::span<const std::string> unexpected);

 private:
  [[nodiscard]] const Tensor& tensor(std::size_t index) const {
    return document_->graph.tensor(match_.values.at(index));
  }
  [[nodiscard]] std::vector<Blob> blobs(Indices indices) const;

  Document* document_;
  std::vector<StateSlot> slots_;
  StateMatch match_;
  std::vector<os::FileStamp> stamps_;
  std::vector<bool> is_unverified_;  ///< This is true for a slot that read() and staged() have to verify.
};

}  // namespace ferry::detail
