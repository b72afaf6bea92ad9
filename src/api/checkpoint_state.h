// The state that a Checkpoint and its items share: the document, and what has been worked out about it.
#pragma once

#include <atomic>
#include <filesystem>
#include <functional>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "graph/outline.h"
#include "graph/selector.h"
#include "os/os.h"
#include "tensorferry/checkpoint.h"

namespace ferry::detail {

class CheckpointState {
 public:
  /// Marks the document as being read for as long as it lives, so that an edit is refused and not raced with.
  class Reading {
   public:
    explicit Reading(const CheckpointState& state);
    Reading(const Reading&) = delete;
    Reading& operator=(const Reading&) = delete;
    ~Reading() { --state_.users_; }

    [[nodiscard]] const Document& document() const { return state_.document_; }

   private:
    const CheckpointState& state_;
  };

  CheckpointState(Document document, std::optional<std::filesystem::path> file)
      : document_(std::move(document)), file_(std::move(file)) {}

  /// Wraps a document in the public class. `file` is the path that it was opened by, if any.
  [[nodiscard]] static Checkpoint wrap(Document document, std::optional<std::filesystem::path> file = {});

  /// Gives the language bindings the document of a checkpoint that has no items, to build live objects from.
  [[nodiscard]] static Document& document_of(Checkpoint& checkpoint) { return checkpoint.state_->document_; }

  /// Edits a checkpoint on its way into or out of live objects, for which a review would only be noise.
  static EditReport edit_in_passing(Checkpoint& checkpoint, const Edits& edits) {
    return checkpoint.state_->edit(edits, false);
  }

  /// Only what no edit changes, such as the name, may be read through this without a Reading.
  [[nodiscard]] const Document& document() const { return document_; }

  /// Returns the file that still holds what the document does, if there is one.
  [[nodiscard]] const std::optional<std::filesystem::path>& file() const { return file_; }

  /// Returns the folder that was opened, if there is one and nothing has been edited.
  [[nodiscard]] std::optional<std::filesystem::path> folder() const;

  /// Returns the number of edits so far.
  [[nodiscard]] std::uint64_t revision() const { return revision_; }

  /// With `review`, the report also warns of what would go wrong when the result is used elsewhere.
  EditReport edit(const Edits& edits, bool review);

  /// Runs `work` while nothing else uses the document, and then forgets what was worked out about it.
  void change(const std::function<void(Document&)>& work);

  // The caller of each of the following holds a Reading.

  [[nodiscard]] const Outline& outline() const;

  /// Returns the whole folder if the document is the unedited weights of one, and otherwise the document.
  [[nodiscard]] const Document& whole() const;

  /// Returns the warnings of the document and, once whole() has read it, those of its folder.
  [[nodiscard]] std::vector<std::string> warnings() const;

  /// Returns the child of `parent` that one segment of `path` names, in constant time after the first call.
  [[nodiscard]] std::optional<EntryId> find_child(EntryId parent, const Selector& path,
                                                  std::size_t position) const;

  /// Verifies those of `storages` that it has not verified before, so that reading each of a thousand views
  /// of one storage does not read all of it again. A write to the storage's file makes it verify anew.
  void verify_once(std::span<const StorageId> storages) const;

 private:
  static constexpr int kEditing = -1;

  Document document_;
  std::optional<std::filesystem::path> file_;
  std::uint64_t revision_ = 0;
  mutable std::atomic<int> users_ = 0;  ///< The number of readers, or kEditing.

  mutable std::mutex mutex_;  // It guards the caches that follow.
  mutable std::optional<Outline> outline_;
  mutable std::optional<Document> whole_;
  mutable std::unordered_map<EntryId, std::unordered_multimap<std::string, EntryId>> children_by_key_;
  mutable std::unordered_map<StorageId, std::optional<os::FileStamp>> verified_;
};

}  // namespace ferry::detail
