#include "ops/diff.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <set>
#include <unordered_map>

#include "base/dtype_table.h"
#include "base/fail.h"
#include "base/limits.h"
#include "formats/program/script_code.h"
#include "graph/program.h"
#include "graph/selection.h"
#include "graph/selector_set.h"
#include "graph/values.h"
#include "ops/compare_bytes.h"
#include "ops/compare_values.h"
#include "ops/describe_value.h"
#include "ops/diff_code.h"
#include "ops/reroot.h"
#include "ops/verify.h"

namespace ferry::detail {
namespace {

/// Compares two nodes of one type. Their contents are compared separately, under their own paths.
bool same_value(const Graph& a, NodeId x, const Graph& b, NodeId y, Tolerance tolerance) {
  if (a.is(x, Kind::real)) {
    const double distance = std::abs(a.real(x) - b.real(y));
    const bool close =
        std::isfinite(distance) && distance <= tolerance.absolute + tolerance.relative * std::abs(b.real(y));
    return close || a.real(x) == b.real(y) || (std::isnan(a.real(x)) && std::isnan(b.real(y)));
  }
  if (a.kind(x) <= Kind::integer || b.kind(y) <= Kind::integer)
    return a.kind(x) == b.kind(y) && a.integer(x) == b.integer(y);
  return a.kind(x) > Kind::global || (b.kind(y) <= Kind::global && a.bytes(x) == b.bytes(y));
}

/// Returns the key that matches a child with its counterpart in the other checkpoint. That is its path
/// segment or, since a set has no order, the value of a set's member.
std::string pairing_key(const Graph& graph, const Entry& entry) {
  if (entry.slot == Entry::Slot::member) {
    if (graph.is(entry.node, Kind::string)) return text("=s{}", graph.bytes(entry.node));
    if (graph.is(entry.node, Kind::integer)) return text("=i{}", graph.integer(entry.node));
  }
  std::string printed;
  append_segment(printed, entry.segment);
  if (entry.slot != Entry::Slot::value || entry.segment.type != Segment::Type::special) return printed;
  // A key that is a float, bytes or a class prints only as its position, so its value is added.
  const NodeId key = graph.items(entry.container)[entry.position - 1];
  if (graph.is(key, Kind::real)) return text("{}={}", printed, graph.real(key));
  if (graph.is(key, Kind::bytes)) return text("{}={}", printed, graph.bytes(key));
  return printed + imported_name(graph, key).value_or("");
}

/// Verifies each storage only once, however many views it has.
void verify_once(const Document& document, NodeId node, std::set<StorageId>& verified) {
  std::vector<StorageId> fresh;
  for (const StorageId id : storages_of(document.graph, node)) {
    if (verified.insert(id).second) fresh.push_back(id);
  }
  require_intact(document, fresh);
}

/// Returns a dense tensor over all the elements of a storage. `count` holds its shape.
Tensor flat_view(const Document& document, StorageId id, DType dtype, std::int64_t& count) {
  static constexpr std::int64_t kUnitStride = 1;
  count = static_cast<std::int64_t>(document.storages[id].blob.size() / item_size(dtype));
  return {.dtype = dtype, .shape = {&count, 1}, .strides = {&kUnitStride, 1}, .storage = id};
}

class Differ {
 public:
  Differ(const Document& a, const Document& b, Tolerance tolerance, const Progress& progress)
      : a_(a), b_(b), in_a_(a), in_b_(b), tolerance_(tolerance), progress_(progress) {}

  Diff run(std::span<const std::string> selectors) {
    Visit root{0, 0, kNoStep, {}, selectors.empty()};
    const std::vector<std::vector<EntryId>> in_a = find_tops(in_a_, selectors);
    const std::vector<std::vector<EntryId>> in_b = find_tops(in_b_, selectors);
    for (std::size_t i = 0; i < selectors.size(); ++i) {
      if (in_a[i].empty() && in_b[i].empty()) fail_no_match(in_a_, Selector(selectors[i]));
    }
    selectors_ = std::make_unique<const SelectorSet>(selectors);
    root.state = selectors_->start();
    root.selected = root.selected || selectors_->selects(root.state);
    for (const StorageId id : used_storages(a_)) total_ += a_.storages[id].blob.size();
    pending_.push_back(std::move(root));
    while (!pending_.empty()) {
      const Visit visit = std::move(pending_.back());
      pending_.pop_back();
      compare(visit);
      compare_code(visit);
    }
    std::ranges::move(code_changes_, std::back_inserter(diff_.changes));
    for (const Document* document : {&a_, &b_}) {
      // A folder goes by the name of its weights, and the other files are no part of those.
      const std::filesystem::path name = document->name;
      const bool names_weights = !document->origin.folder.empty() && name.has_extension() &&
                                 document->origin.members.empty() && document->format != Format::dcp;
      for (const std::string& part : unexamined_parts(*document))
        diff_.unexamined.push_back(
            text("{} of {}", part, (names_weights ? name.parent_path() : name).string()));
    }
    if (selectors.empty()) note_uncompared_extras();
    return std::move(diff_);
  }

 private:
  static constexpr std::size_t kNoStep = std::numeric_limits<std::size_t>::max();

  /// Paths share their leading steps. The text of a path is built only when it has a change.
  struct Step {
    std::size_t parent;
    const Segment* segment;
  };

  /// Holds a path to compare, with its entry in each checkpoint that has it.
  struct Visit {
    EntryId a;
    EntryId b;
    std::size_t last_step;
    SelectorSet::State state;
    bool selected;
  };

  /// Returns the file whose root an entry is. For any other entry it returns an empty document.
  static const Document& file_at(const Outline& outline, EntryId id) {
    static const Document kNoFile;
    const Document& document = outline.document();
    if (outline[id].file != kNoNode)
      return *document.nested[document.graph.file(outline[id].file).index].opened;
    return id == 0 ? document : kNoFile;
  }

  /// A program's code is compared as a whole, if its section is selected.
  void compare_code(const Visit& visit) {
    if (visit.a == kNoEntry || visit.b == kNoEntry) return;
    const CodeOwner ours{a_, file_at(in_a_, visit.a)};
    const CodeOwner theirs{b_, file_at(in_b_, visit.b)};
    if (!ours.file.program && !theirs.file.program) return;
    if (!visit.selected &&
        !selectors_->selects(selectors_->step(visit.state, Segment::special(kCodeSection))))
      return;
    for (Change& change : diff_code(ours, theirs)) {
      if (visit.last_step != kNoStep) change.path.insert(0, path_of(visit) + '/');
      code_changes_.push_back(std::move(change));
    }
  }

  [[nodiscard]] std::string path_of(const Visit& visit) const {
    std::vector<const Segment*> upwards;
    for (std::size_t at = visit.last_step; at != kNoStep; at = steps_[at].parent)
      upwards.push_back(steps_[at].segment);
    return path_text(upwards);
  }

  void note(const Visit& visit, ChangeKind kind, std::string a, std::string b,
            std::optional<ValueDifference> numbers = {}) {
    diff_.changes.push_back({path_of(visit), kind, std::move(a), std::move(b), numbers});
  }

  void compare(const Visit& visit) {
    if (!visit.selected) return descend(visit);
    if (visit.a == kNoEntry)
      return note(visit, ChangeKind::added, "", describe_value(b_, in_b_[visit.b].node));
    if (visit.b == kNoEntry)
      return note(visit, ChangeKind::removed, describe_value(a_, in_a_[visit.a].node), "");
    const NodeId x = in_a_[visit.a].node;
    const NodeId y = in_b_[visit.b].node;
    if ((in_a_[visit.a].file == kNoNode) != (in_b_[visit.b].file == kNoNode))
      return note(visit, ChangeKind::type, held_kind(a_.graph, in_a_[visit.a]),
                  held_kind(b_.graph, in_b_[visit.b]));
    if (compare_as_numpy(visit, x, y)) return;
    const bool is_name = imported_name(a_.graph, x).has_value();
    if (kind_of(a_.graph, x) != kind_of(b_.graph, y) || is_name != imported_name(b_.graph, y).has_value())
      return note(visit, ChangeKind::type, kind_of(a_.graph, x), kind_of(b_.graph, y));
    if (is_name) return;
    if (in_a_.is_tensor(visit.a)) {
      compare_tensors(visit, x, y);
    } else if (const auto from = as_device(a_.graph, x), to = as_device(b_.graph, y); from && to) {
      if (from != to) note(visit, ChangeKind::device, escaped(from->str()), escaped(to->str()));
    } else if (is_bytes(a_.graph, x) && is_bytes(b_.graph, y)
                   ? !same_bytes(*bytes_source(a_, x), *bytes_source(b_, y))
                   : !same_value(a_.graph, x, b_.graph, y, tolerance_)) {
      const std::string before = describe_value(a_, x);
      const std::string after = describe_value(b_, y);
      note(visit, ChangeKind::value, before, before == after ? "other content" : after);
    }
    descend(visit);
  }

  static std::string held_kind(const Graph& graph, const Entry& entry) {
    return text("{}{}", kind_of(graph, entry.node), entry.file == kNoNode ? "" : " saved as bytes");
  }

  /// Returns false if the two are not both numpy's arrays or scalars.
  bool compare_as_numpy(const Visit& visit, NodeId x, NodeId y) {
    const std::optional<NumpyValue> ours = comparable_numpy_value(a_, x);
    const std::optional<NumpyValue> theirs = comparable_numpy_value(b_, y);
    if (!ours || !theirs) return false;
    for (Change& change : compare_numpy_values(a_, *ours, b_, *theirs, tolerance_))
      change.numbers ? note_numbers(visit, *change.numbers)
                     : note(visit, change.kind, std::move(change.a), std::move(change.b));
    return true;
  }

  void note_numbers(const Visit& visit, const ValueDifference& found) {
    diff_.max_abs = std::max(diff_.max_abs, found.max_abs);
    if (found.differing > 0 || found.nans_a > 0)
      note(visit, found.differing > 0 ? ChangeKind::values : ChangeKind::nans, "", "", found);
  }

  /// Notes the records and the metadata that no path leads to, unless both checkpoints have the same.
  void note_uncompared_extras() {
    const auto extras = [](const Document& document) {
      std::set<std::pair<std::string, std::string>> found;
      const auto add = [&](const Document& file, std::string_view where) {
        for (const auto& [key, value] : file.metadata) {
          if (key != "format") found.emplace(text("the metadata {}{}", escaped(key), where), value);
        }
        if (file.program) return;  // Its records are compared with its code.
        for (const Attachment& record : file.attachments) {
          found.emplace(text("the record {}{}", escaped(record.name), where),
                        record.blob.crc ? text("{} {}", record.blob.size(), *record.blob.crc)
                                        : text("{}", static_cast<const void*>(&record)));
        }
      };
      add(document, "");
      for (const NestedFile& file : document.nested) {
        if (file.opened) add(*file.opened, " of a file that is held as bytes");
      }
      return found;
    };
    std::vector<std::pair<std::string, std::string>> unequal;
    std::ranges::set_symmetric_difference(extras(a_), extras(b_), std::back_inserter(unequal));
    for (const auto& [name, content] : unequal) {
      std::string part = text("{} (it may differ)", name);
      if (diff_.unexamined.empty() || diff_.unexamined.back() != part)
        diff_.unexamined.push_back(std::move(part));
    }
  }

  /// Returns the children with their pairing keys. `_metadata` is left out: most formats have no place for
  /// it.
  static std::vector<std::pair<std::string, EntryId>> children(const Outline& outline, EntryId id) {
    std::vector<std::pair<std::string, EntryId>> found;
    const Graph& graph = outline.document().graph;
    for (const EntryId child : id == kNoEntry ? std::vector<EntryId>() : outline.children(id)) {
      const Entry& entry = outline[child];
      if (entry.is_state_dict_metadata()) continue;
      if (entry.slot == Entry::Slot::field && entry.segment.text == kCodeSection)
        continue;  // See diff_code().
      // Only one of a nested class's two pickled forms gets an entry as a key or a callable, so that entry is
      // skipped.
      const bool is_part = entry.slot == Entry::Slot::key ||
                           (entry.slot == Entry::Slot::field && entry.segment.text != "state");
      if (!is_part || !imported_name(graph, entry.node)) found.emplace_back(pairing_key(graph, entry), child);
    }
    return found;
  }

  void descend(const Visit& visit) {
    const auto expanded = [](const Outline& outline, EntryId id) {
      return id == kNoEntry || outline[id].same_as == kNoEntry ? id : outline[id].same_as;
    };
    const EntryId x = expanded(in_a_, visit.a);
    const EntryId y = expanded(in_b_, visit.b);
    const auto ours = children(in_a_, x);
    const auto theirs = children(in_b_, y);
    if ((ours.empty() && theirs.empty()) || !seen_.emplace(x, y, visit.selected).second) return;
    if (seen_.size() > kMaxNodes / 10)
      fail_limit(a_.name, text("it shares its containers too differently from {} to be compared", b_.name));

    std::unordered_map<std::string_view, EntryId> unmatched(theirs.begin(), theirs.end());
    const std::size_t first = pending_.size();
    for (const auto& [key, child] : ours) {
      const auto counterpart = unmatched.extract(key);
      add_visit(visit, in_a_[child].segment, child, counterpart ? counterpart.mapped() : kNoEntry);
    }
    for (const auto& [key, child] : theirs) {
      if (unmatched.contains(key)) add_visit(visit, in_b_[child].segment, kNoEntry, child);
    }
    std::reverse(pending_.begin() + static_cast<std::ptrdiff_t>(first), pending_.end());
  }

  void add_visit(const Visit& parent, const Segment& segment, EntryId a, EntryId b) {
    Visit visit{a, b, steps_.size(), {}, parent.selected};
    steps_.push_back({parent.last_step, &segment});
    if (!parent.selected) {
      visit.state = selectors_->step(parent.state, segment);
      visit.selected = selectors_->selects(visit.state);
    }
    if (visit.selected || !visit.state.empty()) pending_.push_back(std::move(visit));
  }

  void compare_tensors(const Visit& visit, NodeId x, NodeId y) {
    ++diff_.compared_tensors;
    const Device from = device_of(a_, x);
    const Device to = device_of(b_, y);
    if (from != to) note(visit, ChangeKind::device, escaped(from.str()), escaped(to.str()));
    if (a_.graph.is(x, Kind::tensor)) {
      const Tensor& s = a_.graph.tensor(x);
      const Tensor& t = b_.graph.tensor(y);
      if (s.dtype != t.dtype)
        note(visit, ChangeKind::dtype, std::string(to_string(s.dtype)), std::string(to_string(t.dtype)));
      if (!std::ranges::equal(s.shape, t.shape))
        return note(visit, ChangeKind::shape, shape_text(s.shape), shape_text(t.shape));
      if (!same_parameters(s, t)) note(visit, ChangeKind::value, "its layout or quantizer", "another");
    }
    verify_once(a_, x, verified_a_);
    verify_once(b_, y, verified_b_);

    std::array<std::int64_t, 2> counts{};
    const std::vector<Tensor> ours = dense_parts(a_, x, counts[0]);
    const std::vector<Tensor> theirs = dense_parts(b_, y, counts[1]);
    const auto same_shape = [](const Tensor& s, const Tensor& t) {
      return std::ranges::equal(s.shape, t.shape);
    };
    if (!std::ranges::equal(ours, theirs, same_shape))
      return note(visit, ChangeKind::value, human_size(value_bytes(a_, x)), human_size(value_bytes(b_, y)));
    ValueDifference found;
    for (std::size_t i = 0; i < ours.size(); ++i) {
      const auto part = compare_values(a_, ours[i], b_, theirs[i], tolerance_,
                                       [this](std::uint64_t bytes) { advance(bytes); });
      if (part) accumulate(found, *part);
      if (!part && ours[i].dtype == theirs[i].dtype)
        return note(visit, ChangeKind::value, "values that cannot be compared", "others");
    }
    note_numbers(visit, found);
  }

  /// Compares the layouts of two sparse tensors, or the schemes and scales of two quantized ones.
  [[nodiscard]] bool same_parameters(const Tensor& s, const Tensor& t) const {
    if (s.kind != TensorKind::sparse && s.kind != TensorKind::quantized) return true;
    const auto plain = [](const Graph& graph, NodeId node) {
      const bool is_layout = graph.is(node, Kind::object) && graph.items(graph.object(node).args).size() == 1;
      return is_layout ? graph.items(graph.object(node).args).front() : node;
    };
    return std::ranges::equal(a_.graph.items(s.parts), b_.graph.items(t.parts), [&](NodeId x, NodeId y) {
      x = plain(a_.graph, x);
      y = plain(b_.graph, y);
      return a_.graph.kind(x) == b_.graph.kind(y) && same_value(a_.graph, x, b_.graph, y, {});
    });
  }

  /// Returns the dense tensors that hold the data of `node`. `count` backs the shape of a part that is a
  /// whole storage, and must outlive the result.
  static std::vector<Tensor> dense_parts(const Document& document, NodeId node, std::int64_t& count) {
    const Graph& graph = document.graph;
    if (graph.is(node, Kind::storage))
      return {flat_view(document, graph.storage(node).id, graph.storage(node).dtype.value_or(DType::uint8),
                        count)};
    const Tensor& tensor = graph.tensor(node);
    std::vector<Tensor> parts;
    if (tensor.storage != kNoStorage)
      parts.push_back(facts(tensor.dtype).per_byte > 1
                          ? flat_view(document, tensor.storage, tensor.dtype, count)
                          : tensor);
    for (const NodeId inner : inner_tensors(graph, node)) parts.push_back(graph.tensor(inner));
    return parts;
  }

  void advance(std::uint64_t bytes) {
    done_ = std::min(done_ + bytes, total_);
    if (progress_) progress_(done_, total_);
  }

  const Document& a_;
  const Document& b_;
  Outline in_a_;
  Outline in_b_;
  Tolerance tolerance_;
  const Progress& progress_;
  std::unique_ptr<const SelectorSet> selectors_;
  std::vector<Step> steps_;
  std::vector<Visit> pending_;
  std::set<std::tuple<EntryId, EntryId, bool>> seen_;
  std::set<StorageId> verified_a_;
  std::set<StorageId> verified_b_;
  Diff diff_;
  std::vector<Change> code_changes_;
  std::uint64_t done_ = 0;
  std::uint64_t total_ = 0;
};

}  // namespace

Diff diff_documents(const Document& a, const Document& b, const DiffOptions& options) {
  for (const double tolerance : {options.atol, options.rtol}) {
    if (std::isfinite(tolerance) && tolerance >= 0) continue;
    fail(ErrorKind::argument, text("{} is not a tolerance.", tolerance),
         "Give atol and rtol as numbers that are not negative, such as 1e-6.");
  }
  const std::optional<Document> part_a = options.root_a ? rooted_view(a, *options.root_a) : std::nullopt;
  const std::optional<Document> part_b = options.root_b ? rooted_view(b, *options.root_b) : std::nullopt;
  return Differ(part_a ? *part_a : a, part_b ? *part_b : b, {options.atol, options.rtol}, options.progress)
      .run(options.selectors);
}

}  // namespace ferry::detail
