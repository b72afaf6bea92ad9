#include "exercise.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <nlohmann/json.hpp>

#include "api/checkpoint_state.h"
#include "base/table.h"
#include "formats/nested/archive_output.h"
#include "formats/sharded/shard_plan.h"
#include "graph/selection.h"
#include "inventory/inventory.h"
#include "io/transfer/write_layout.h"
#include "load/sanitized_pickle.h"
#include "ops/check.h"
#include "ops/device_report.h"
#include "ops/diff.h"
#include "ops/edit.h"
#include "ops/tree.h"
#include "ops/value_scan.h"
#include "ops/verify.h"
#include "ops/write_output.h"
#include "string_sink.h"

namespace ferry::fuzz {
namespace {

using namespace detail;

/// A small file can describe a huge broadcast tensor. Writing that out is slow, but not wrong.
constexpr std::uint64_t kLargestOutput = 1U << 18U;
constexpr std::size_t kPathsToTry = 8;
constexpr std::size_t kItemsToTry = 32;

bool is_safe_to_print(std::string_view text) {
  return std::ranges::none_of(text, [](unsigned char c) { return (c < ' ' && c != '\n') || c == 0x7f; });
}

bool is_small(const Inventory& inventory) {
  return std::ranges::all_of(inventory.tensors,
                             [](const TensorRow& row) { return row.nbytes <= kLargestOutput; });
}

void check_listing(const Document& document) {
  const Inventory inventory = make_inventory(document);
  require(is_safe_to_print(to_text(inventory)), "the listing has no control characters");
  require(nlohmann::json::accept(to_json(inventory)), "the listing is JSON");
  const Outline outline(document);
  for (EntryId id = 0; id < outline.size(); id += outline.size() / kPathsToTry + 1) {
    const std::string path = outline.path(id);
    std::vector<EntryId> found;
    attempt([&] { found = select_tops(outline, Selector(path)); });
    require(std::ranges::count(found, id) == 1, "a printed path selects its own value: " + path);
  }
}

void check_views(const Document& document) {
  const TextWidthScope narrow(40);
  const Tree tree = make_tree(document, {});
  require(is_safe_to_print(to_text(tree)), "the tree has no control characters");
  require(nlohmann::json::accept(to_json(tree)), "the tree is JSON");
  if (!is_small(make_inventory(document))) return;
  const CheckOptions rules{.only = {Device()}, .no_strays = true, .finite = true, .weights_only = true};
  require(is_safe_to_print(to_text(CheckReport{{check_document(document, rules)}})),
          "the check has no control characters");
  require(is_safe_to_print(to_text(make_statistics(document, {}, {}), ListOptions{.fold = true})),
          "the statistics have no control characters");
}

/// Walks the first few items as a user of the public API would.
void check_browsing(const Checkpoint& checkpoint) {
  std::vector<Item> items{checkpoint.root()};
  for (std::size_t i = 0; i < std::min(items.size(), kItemsToTry); ++i) {
    const Item item = items[i];
    const std::string path = item.path();
    require(checkpoint.contains(path) && checkpoint[path].path() == path,
            "a path leads to its item: " + path);
    attempt([&] {
      if (item.kind() != ItemKind::tensor) return static_cast<void>(item.string());
      if (item.tensor().nbytes <= kLargestOutput) static_cast<void>(item.read());
    });
    if (!item.same_as()) std::ranges::copy(item.children(), std::back_inserter(items));
  }
}

/// Checks a file that was just written. No step may fail, so `noexcept` turns any error into an abort.
void check_copy(const Document& document, const Inventory& before, std::string bytes,
                OutputFormat format) noexcept {  // NOLINT(bugprone-exception-escape)
  const Document copy = open_document(memory_source("copy", std::move(bytes)));
  if (!verify_document(copy).damage.empty()) {
    // A nested file that nothing changes is copied as it is, with its own checksums.
    const bool holds_a_file = !copy.nested.empty() || !copy.origin.damage.empty();
    require(holds_a_file && !verify_document(document).damage.empty(), "the output is intact");
    return;
  }
  require(make_inventory(copy).tensors.size() == before.tensors.size(), "the output has every tensor");
  if (format == OutputFormat::safetensors || !is_small(before)) return;
  for (const Change& change : diff_documents(document, copy, {}).changes)
    require(!change.is_difference(), "the output has the input's value at " + change.path);
}

void check_rewriting_as(const Document& document, OutputFormat format) {
  StringSink sink;
  Inventory before;
  const bool written = attempt([&] {
    before = make_inventory(document);
    const OutputPlan plan = plan_output(document, format);
    if (plan.layout.size() <= kLargestOutput) write_output(document, plan, sink);
  });
  if (!written || sink.bytes.empty()) return;
  check_copy(document, before, std::move(sink.bytes), format);
}

void check_rewriting_its_archive(const Document& document) {
  StringSink sink;
  const bool written = attempt([&] {
    if (!fits_its_archive(document)) return;
    const OutputPlan plan = plan_archive(document);
    if (plan.layout.size() <= kLargestOutput) write_output(document, plan, sink);
  });
  if (written && !sink.bytes.empty())
    attempt([&] { static_cast<void>(open_document(memory_source("copy", std::move(sink.bytes)))); });
}

}  // namespace

void require(bool holds, std::string_view invariant) {
  if (holds) return;
  std::fprintf(stderr, "broken promise: %s\n", std::string(invariant).c_str());
  std::abort();
}

bool attempt(const std::function<void()>& step) {
  try {
    step();
    return true;
  } catch (const Error& error) {
    require(is_safe_to_print(error.what()), "an error has no control characters");
    return false;
  }
}

std::string bytes_of(const Layout& layout) {
  StringSink sink;
  require(!write_layout(layout, sink), "a layout of bytes in memory can be written");
  return std::move(sink.bytes);
}

void check_rewriting(const Document& document) {
  check_rewriting_as(document, OutputFormat::torch);
  check_rewriting_as(document, OutputFormat::safetensors);
  if (document.format == Format::joblib) check_rewriting_as(document, OutputFormat::joblib);
  check_rewriting_its_archive(document);
}

void exercise(Document opened) {
  Checkpoint checkpoint = CheckpointState::wrap(std::move(opened));
  attempt([&] { check_browsing(checkpoint); });
  Document& document = CheckpointState::document_of(checkpoint);
  attempt([&] { check_listing(document); });
  attempt([&] { static_cast<void>(report_devices(document)); });
  attempt([&] { static_cast<void>(verify_document(document)); });
  attempt([&] { check_views(document); });
  for (const auto unknown : {SanitizeOptions::Unknown::error, SanitizeOptions::Unknown::placeholder})
    attempt([&] { static_cast<void>(sanitize_pickle(document, {.unknown = unknown})); });
  attempt([&] { static_cast<void>(plan_shards(document, OutputFormat::torch, 64)); });
  check_rewriting(document);
  if (document.program && attempt([&] { apply_edits(document, {.map = Device("cuda:12")}); }))
    check_rewriting_as(document, OutputFormat::torch);
  if (document.program) attempt([&] { apply_edits(document, {.state_dict = true}); });
  const Edits edits{.map = Device("cuda:1"), .cast = DType::bfloat16, .compact = true};
  if (attempt([&] { apply_edits(document, edits); })) check_rewriting_as(document, OutputFormat::torch);
}

}  // namespace ferry::fuzz
