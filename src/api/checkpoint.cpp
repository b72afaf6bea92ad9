#include "tensorferry/checkpoint.h"

#include <array>
#include <deque>
#include <mutex>

#include "api/checkpoint_state.h"
#include "base/fail.h"
#include "formats/formats.h"
#include "graph/values.h"
#include "inventory/inventory.h"
#include "io/damage.h"
#include "io/sources/url_source.h"
#include "ops/cast.h"
#include "ops/check.h"
#include "ops/device_report.h"
#include "ops/diff.h"
#include "ops/html/page.h"
#include "ops/restore_frozen.h"
#include "ops/save.h"
#include "ops/tree.h"
#include "ops/value_scan.h"
#include "ops/verify.h"

namespace ferry {
namespace {

using detail::CheckpointState;
using Reading = CheckpointState::Reading;

class ReaderSource final : public detail::Source {
 public:
  ReaderSource(std::shared_ptr<Reader> reader, std::string name)
      : Source(std::move(name), reader->size(), Access::bulk), reader_(std::move(reader)) {}

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    detail::require_within(*this, offset, out.size());
    if (out.empty()) return;
    std::unique_lock turn(mutex_, std::defer_lock);
    if (!reader_->is_thread_safe()) turn.lock();
    reader_->read(offset, out);
  }

 private:
  std::shared_ptr<Reader> reader_;
  mutable std::mutex mutex_;
};

}  // namespace

std::string_view to_string(OutputFormat format) {
  constexpr auto kNames = std::to_array<std::string_view>({"torch", "safetensors", "pickle", "joblib"});
  return kNames.at(static_cast<std::size_t>(format));
}

Checkpoint::Checkpoint(std::shared_ptr<CheckpointState> state) : state_(std::move(state)) {}
Checkpoint::Checkpoint(Checkpoint&&) noexcept = default;
Checkpoint& Checkpoint::operator=(Checkpoint&&) noexcept = default;
Checkpoint::~Checkpoint() = default;

Checkpoint Checkpoint::open(const std::filesystem::path& path) {
  return CheckpointState::wrap(detail::open_document(path), path);
}

Checkpoint Checkpoint::from_memory(std::span<const std::byte> bytes, std::string_view name,
                                   std::shared_ptr<const void> owner) {
  return CheckpointState::wrap(
      detail::open_document(detail::memory_source(detail::escaped(name), bytes, std::move(owner))));
}

Checkpoint Checkpoint::from_memory(std::vector<std::byte>&& bytes, std::string_view name) {
  const auto owner = std::make_shared<const std::vector<std::byte>>(std::move(bytes));
  return from_memory(*owner, name, owner);
}

Checkpoint Checkpoint::from_reader(std::shared_ptr<Reader> reader, std::string_view name) {
  if (!reader)
    detail::fail(ErrorKind::argument, detail::text("the reader of {} is null.", detail::escaped(name)),
                 "Pass a reader.");
  return CheckpointState::wrap(
      detail::open_document(std::make_shared<ReaderSource>(std::move(reader), detail::escaped(name))));
}

const std::string& Checkpoint::name() const { return state_->document().name; }
std::string_view Checkpoint::format() const { return to_string(state_->document().format); }
bool Checkpoint::is_sharded() const { return state_->document().is_sharded(); }

std::vector<std::string> Checkpoint::warnings() const {
  const Reading reading(*state_);
  std::vector<std::string> warnings = state_->warnings();
  for (std::string& warning : detail::overflow_warnings(reading.document()))
    warnings.push_back(std::move(warning));
  return warnings;
}

Item Checkpoint::root() const {
  const Reading reading(*state_);
  return {state_, state_->revision(), 0};
}

Inventory Checkpoint::inventory(const std::vector<std::string>& selectors) const {
  const Reading reading(*state_);
  return detail::make_inventory(state_->whole(), selectors);
}

Inventory Checkpoint::statistics(const std::vector<std::string>& selectors, const Progress& progress) const {
  const Reading reading(*state_);
  return detail::make_statistics(state_->whole(), selectors, progress);
}

Tree Checkpoint::tree(const TreeOptions& options) const {
  const Reading reading(*state_);
  return detail::make_tree(state_->whole(), options);
}

std::vector<Device> Checkpoint::devices() const { return detail::devices_in(Reading(*state_).document()); }

DeviceReport Checkpoint::device_report() const {
  const Reading reading(*state_);
  return detail::report_devices(state_->whole(), state_->file());
}

DeviceReport Checkpoint::save_html(const std::filesystem::path& path) const {
  const Reading reading(*state_);
  detail::check_page_target(state_->whole(), path);
  DeviceReport report = device_report();
  detail::write_page(to_html(report, inventory()), path);
  return report;
}

EditReport Checkpoint::edit(const Edits& edits) { return state_->edit(edits, true); }

std::vector<std::string> Checkpoint::restore_frozen(
    const std::vector<std::reference_wrapper<const Checkpoint>>& pretrained, const Progress& progress) {
  std::deque<Reading> readings;
  std::vector<const detail::Document*> sources;
  sources.reserve(pretrained.size());
  for (const Checkpoint& source : pretrained)
    sources.push_back(&readings.emplace_back(*source.state_).document());
  std::vector<std::string> paths;
  state_->change(
      [&](detail::Document& document) { paths = detail::restore_frozen(document, sources, progress); });
  return paths;
}

SaveReport Checkpoint::save(const std::filesystem::path& path, const SaveOptions& options) const {
  return detail::save_document(Reading(*state_).document(), path, options);
}

SaveReport Checkpoint::save_to(const WriteFunction& writer, const SaveOptions& options) const {
  return detail::save_document(Reading(*state_).document(), writer, options);
}

VerifyReport Checkpoint::verify(const Progress& progress) const {
  const Reading reading(*state_);
  return detail::verify_document(state_->whole(), progress);
}

CheckReport Checkpoint::check(const CheckOptions& options) const {
  const Reading reading(*state_);
  const detail::Document& document = reading.document();
  if (const std::optional<std::filesystem::path> folder = state_->folder()) {
    const detail::UrlScope urls(detail::url_system_of(document.inputs));
    return detail::check_path(*folder, options);
  }
  const bool is_changed = state_->revision() > 0 || document.format == detail::Format::in_memory;
  return {.files = {detail::check_document(document, options, is_changed)}};
}

CheckReport check(const std::filesystem::path& path, const CheckOptions& options) {
  return detail::check_path(path, options);
}

Diff Checkpoint::diff(const Checkpoint& b, const DiffOptions& options) const {
  return detail::diff_documents(Reading(*state_).document(), Reading(*b.state_).document(), options);
}

}  // namespace ferry
