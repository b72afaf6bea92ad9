#include "api/checkpoint_state.h"

#include <algorithm>
#include <set>

#include "base/fail.h"
#include "formats/folders/folder_input.h"
#include "io/sources/url_source.h"
#include "ops/edit.h"
#include "ops/move_review.h"
#include "ops/verify.h"

namespace ferry::detail {
namespace {

[[noreturn]] void fail_in_use(const Document& document) {
  fail(ErrorKind::unsupported, text("{} cannot be edited and used at the same time.", document.name),
       "Let the other call finish first, or open the checkpoint once more.");
}

}  // namespace

CheckpointState::Reading::Reading(const CheckpointState& state) : state_(state) {
  int users = state.users_;
  do {
    if (users == kEditing) fail_in_use(state.document_);
  } while (!state.users_.compare_exchange_weak(users, users + 1));
}

Checkpoint CheckpointState::wrap(Document document, std::optional<std::filesystem::path> file) {
  return Checkpoint(std::make_shared<CheckpointState>(std::move(document), std::move(file)));
}

EditReport CheckpointState::edit(const Edits& edits, bool review) {
  EditReport report;
  change([&](Document& document) {
    const std::optional<MoveReview> before = review ? std::optional(MoveReview(document)) : std::nullopt;
    report = apply_edits(document, edits);
    if (before) before->finish(document, edits, report);
  });
  return report;
}

void CheckpointState::change(const std::function<void(Document&)>& work) {
  if (int nobody = 0; !users_.compare_exchange_strong(nobody, kEditing)) fail_in_use(document_);
  const auto end_editing = [](std::atomic<int>* users) { *users = 0; };
  const std::unique_ptr<std::atomic<int>, decltype(end_editing)> editing(&users_);

  work(document_);
  whole_.reset();
  ++revision_;
  file_.reset();
  outline_.reset();
  children_by_key_.clear();
}

const Outline& CheckpointState::outline() const {
  const std::scoped_lock lock(mutex_);
  return outline_ ? *outline_ : outline_.emplace(document_);
}

const Document& CheckpointState::whole() const {
  if (!file_ || document_.origin.companions.empty()) return document_;
  const std::scoped_lock lock(mutex_);
  if (whole_) return *whole_;
  const UrlScope urls(url_system_of(document_.inputs));
  return whole_.emplace(open_whole_folder(folder().value_or(document_.origin.folder)));
}

std::optional<std::filesystem::path> CheckpointState::folder() const {
  const std::filesystem::path& opened = document_.origin.folder;
  if (!file_ || opened.empty()) return std::nullopt;
  // Messages spell the folder as the caller did, unless the working directory has changed since.
  const UrlScope urls(url_system_of(document_.inputs));
  return same_file(*file_, opened) ? *file_ : opened;
}

std::vector<std::string> CheckpointState::warnings() const {
  std::vector<std::string> warnings = input_warnings(document_);
  const std::scoped_lock lock(mutex_);
  if (!whole_) return warnings;
  const std::set<std::string> own(warnings.begin(), warnings.end());
  std::ranges::copy_if(whole_->warnings, std::back_inserter(warnings),
                       [&](const std::string& warning) { return !own.contains(warning); });
  return warnings;
}

std::optional<EntryId> CheckpointState::find_child(EntryId parent, const Selector& path,
                                                   std::size_t position) const {
  const Outline& entries = outline();
  const std::scoped_lock lock(mutex_);
  auto& children = children_by_key_[parent];
  if (children.empty()) {
    for (const EntryId child : entries.children(parent))
      children.emplace(entries[child].segment.plain(), child);
  }
  // The string "3" and the integer 3 have the same key here, and the selector tells them apart.
  for (auto [child, end] = children.equal_range(path.plain(position)); child != end; ++child) {
    if (path.names(position, entries[child->second].segment)) return child->second;
  }
  return std::nullopt;
}

void CheckpointState::verify_once(std::span<const StorageId> storages) const {
  for (const StorageId id : storages) {
    const SourcePtr& source = document_.storages[id].blob.source;
    const auto file = source ? source->file() : nullptr;
    const auto stamp = file != nullptr ? std::optional(os::stamp(*file, source->name())) : std::nullopt;
    std::unique_lock lock(mutex_);
    if (const auto found = verified_.find(id); found != verified_.end() && found->second == stamp) continue;
    lock.unlock();
    require_intact(document_, {&id, 1});
    lock.lock();
    verified_[id] = stamp;
  }
}

}  // namespace ferry::detail
