// Renders an inventory as text and as JSON.
#include <algorithm>
#include <array>
#include <cmath>
#include <deque>
#include <set>
#include <unordered_map>

#include "base/json_writer.h"
#include "base/table.h"
#include "base/text.h"
#include "inventory/folding.h"
#include "inventory/subtrees.h"
#include "tensorferry/inventory.h"

namespace ferry {
namespace detail {
namespace {

constexpr std::size_t kMaxNotedPathLength = 80;

/// Returns, for each row, the first row with the same storage. That may be the row itself.
std::vector<const TensorRow*> first_users(const std::vector<TensorRow>& rows) {
  std::unordered_map<std::uint32_t, const TensorRow*> first(rows.size());
  std::vector<const TensorRow*> users;
  users.reserve(rows.size());
  for (const TensorRow& row : rows) {
    users.push_back(row.storage ? first.try_emplace(*row.storage, &row).first->second : &row);
  }
  return users;
}

/// A note that several rows share cannot name the path of `first_user`.
std::string notes_on(const TensorRow& row, const TensorRow& first_user, bool names_path) {
  std::string notes;
  const auto add = [&notes](std::string_view note) { notes.append(notes.empty() ? "" : "; ").append(note); };
  if (row.belongs_on) add("stray, belongs on " + escaped(row.belongs_on->str()));
  if (!row.saved) add(row.role == Role::unregistered ? "missed by .to(), not saved" : "not saved");
  if (row.kind != TensorKind::dense && row.kind != TensorKind::meta) add(to_string(row.kind));
  if (&first_user != &row) {
    const bool tied =
        row.nbytes == row.storage_nbytes && row.shape == first_user.shape && row.dtype == first_user.dtype;
    add((tied ? "tied to " : "shares storage with ") +
        (names_path ? shortened(first_user.path, kMaxNotedPathLength) : "earlier tensors"));
  } else if (row.kind == TensorKind::dense && row.nbytes < row.storage_nbytes) {
    add("view of " + human_size(row.storage_nbytes));
  }
  return notes;
}

std::string totals(const std::vector<TensorRow>& rows, const std::vector<const TensorRow*>& users) {
  std::uint64_t stored = 0;
  std::size_t strays = 0;
  std::set<Device> devices;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    if (users[i] == &rows[i]) stored += rows[i].storage_nbytes;
    if (rows[i].belongs_on) ++strays;
    if (i == 0 || rows[i].device != rows[i - 1].device) devices.insert(rows[i].device);
  }
  std::vector<std::string> names;
  names.reserve(devices.size());
  for (const Device& device : devices) names.push_back(escaped(device.str()));
  return text("{}, {} of storage, on {}{}", counted(rows.size(), "tensor"), human_size(stored), listed(names),
              strays == 0 ? "" : "; " + counted(strays, "stray"));
}

Style style_of_device(const TensorRow& row) {
  if (row.belongs_on) return Style::odd;
  return row.device.is_accelerator() ? Style::accent : Style::plain;
}

/// One line stands for one tensor or, if it is folded, for `count` that are alike.
struct ListLine {
  const TensorRow* row;
  std::size_t first;  ///< This is the position of its first tensor in the inventory.
  std::size_t count = 1;
};

/// Returns the row that stands for a fold. Its `nbytes` is that of all the members.
TensorRow folded_row(const std::vector<TensorRow>& rows, const Fold& fold) {
  TensorRow joined = rows[fold.members.front()];
  joined.path = fold.path;
  joined.storage.reset();
  joined.nbytes *= fold.members.size();
  if (!joined.statistics) return joined;
  Statistics& all = joined.statistics.emplace();
  double weight_so_far = 0;
  for (const std::size_t member : fold.members) {
    const Statistics& own = rows[member].statistics.value_or(Statistics());
    all.nans += own.nans;
    all.infinities += own.infinities;
    if (!own.min || !own.max || !own.mean) continue;
    const std::uint64_t elements = rows[member].nbytes / item_size(joined.dtype);
    const auto weight =
        static_cast<double>(std::max(elements, own.nans + own.infinities + 1) - own.nans - own.infinities);
    weight_so_far += weight;
    all.mean = std::lerp(all.mean.value_or(0), *own.mean, weight / weight_so_far);
    all.min = std::min(all.min.value_or(*own.min), *own.min);
    all.max = std::max(all.max.value_or(*own.max), *own.max);
  }
  return joined;
}

/// Orders and folds the rows of an inventory.
struct ListLayout {
  ListLayout(const Inventory& inventory, const ListOptions& options) : users(first_users(inventory.tensors)) {
    const std::vector<TensorRow>& rows = inventory.tensors;
    if (options.fold) {
      fold(rows);
    } else {
      lines.reserve(rows.size());
      for (std::size_t i = 0; i < rows.size(); ++i) lines.push_back({&rows[i], i});
    }
    if (options.by_size)
      std::ranges::stable_sort(lines, std::greater<>(),
                               [](const ListLine& line) { return line.row->nbytes; });
  }

  /// A tensor that stands out in any way, as a stray or one with a NaN does, does not vanish among the
  /// others.
  void fold(const std::vector<TensorRow>& rows) {
    std::vector<FoldInput> inputs;
    inputs.reserve(rows.size());
    for (std::size_t i = 0; i < rows.size(); ++i) {
      const TensorRow& row = rows[i];
      const bool is_finite = !row.statistics || row.statistics->nans + row.statistics->infinities == 0;
      inputs.push_back({row.path, text("{} {} {} {} {} {} {} {}", to_string(row.dtype), shape_text(row.shape),
                                       row.nbytes, to_string(row.role), is_finite, row.statistics.has_value(),
                                       notes_on(row, *users[i], false), row.device.str())});
    }
    for (const Fold& fold : fold_paths(inputs)) {
      const std::size_t first = fold.members.front();
      const std::size_t count = fold.members.size();
      lines.push_back(
          {count == 1 ? &rows[first] : &folded.emplace_back(folded_row(rows, fold)), first, count});
    }
  }

  std::vector<const TensorRow*> users;
  std::deque<TensorRow> folded;
  std::vector<ListLine> lines;
};

void add_statistics(Table& table, const std::optional<Statistics>& statistics) {
  const Statistics known = statistics.value_or(Statistics());
  for (const std::optional<double>& number : {known.min, known.max, known.mean}) {
    const bool is_whole = number && *number == std::floor(*number) && std::abs(*number) < 1e9;
    table.add(!number ? "-" : is_whole ? text("{:.0f}", *number) : text("{:.4g}", *number));
  }
  for (const std::uint64_t count : {known.nans, known.infinities})
    table.add(statistics ? grouped(count) : "-", count > 0 ? Style::bad : Style::plain);
}

bool has_statistics(const Inventory& inventory) {
  return std::ranges::any_of(inventory.tensors,
                             [](const TensorRow& row) { return row.statistics.has_value(); });
}

Table tabulate(const Inventory& inventory, const ListLayout& layout, bool with_counts) {
  using Align = Table::Align;
  // In a file roles are only inferred, so they are shown for live objects alone.
  const bool with_roles = inventory.format.empty();
  const bool with_statistics = has_statistics(inventory);
  std::vector<std::string_view> headings;
  std::vector<Align> aligns;
  const auto add_columns = [&](bool wanted, Align align, std::initializer_list<std::string_view> names) {
    if (wanted) headings.insert(headings.end(), names);
    aligns.resize(headings.size(), align);
  };
  add_columns(true, Align::left, {"PATH"});
  add_columns(with_counts, Align::right, {"COUNT"});
  add_columns(with_roles, Align::left, {"ROLE"});
  add_columns(true, Align::left, {"DTYPE", "SHAPE"});
  add_columns(!with_statistics, Align::left, {"DEVICE"});
  add_columns(!with_statistics, Align::right, {"SIZE"});
  add_columns(with_statistics, Align::right, {"MIN", "MAX", "MEAN", "NAN", "INF"});
  add_columns(true, Align::left, {""});

  Table table(aligns);
  for (const std::string_view heading : headings) table.add(heading, Style::bold);
  for (const ListLine& line : layout.lines) {
    const TensorRow& row = *line.row;
    table.add(escaped(row.path));
    if (with_counts) table.add(grouped(line.count));
    if (with_roles) table.add(to_string(row.role));
    table.add(to_string(row.dtype)).add(shape_text(row.shape));
    if (with_statistics) {
      add_statistics(table, row.statistics);
    } else {
      table.add(escaped(row.device.str()), style_of_device(row)).add(human_size(row.nbytes));
    }
    table.add(escaped(notes_on(inventory.tensors[line.first], *layout.users[line.first], line.count == 1)),
              row.belongs_on ? Style::odd : Style::faint);
  }
  return table;
}

struct DTypeTotal {
  DType dtype = DType::float32;
  std::size_t tensors = 0;
  std::uint64_t nbytes = 0;  ///< A storage counts once, for the first tensor that uses it.
};

/// The largest comes first.
std::vector<DTypeTotal> totals_by_dtype(const std::vector<TensorRow>& rows,
                                        const std::vector<const TensorRow*>& users) {
  std::vector<DTypeTotal> totals;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    auto total = std::ranges::find(totals, rows[i].dtype, &DTypeTotal::dtype);
    if (total == totals.end()) total = totals.insert(total, {rows[i].dtype});
    ++total->tensors;
    if (users[i] == &rows[i]) total->nbytes += rows[i].storage_nbytes;
  }
  std::ranges::stable_sort(totals, std::greater<>(), &DTypeTotal::nbytes);
  return totals;
}

std::string dtype_line(const std::vector<DTypeTotal>& totals) {
  std::string line;
  for (const DTypeTotal& total : totals) {
    line += text("{} {} {} ({})", line.empty() ? "By dtype:" : ",", to_string(total.dtype),
                 human_size(total.nbytes), counted(total.tensors, "tensor"));
  }
  return wrapped(line, 2) + '\n';
}

std::string dtype_table(const std::vector<DTypeTotal>& totals, bool colour) {
  std::uint64_t whole = 0;
  for (const DTypeTotal& total : totals) whole += total.nbytes;
  Table table({Table::Align::left, Table::Align::right, Table::Align::right, Table::Align::right});
  for (const char* heading : {"DTYPE", "TENSORS", "SIZE", "SHARE"}) table.add(heading, Style::bold);
  for (const DTypeTotal& total : totals) {
    table.add(to_string(total.dtype)).add(grouped(total.tensors)).add(human_size(total.nbytes));
    table.add(text("{:.0f}%", 100 * static_cast<double>(total.nbytes) /
                                  static_cast<double>(std::max<std::uint64_t>(whole, 1))));
  }
  return table.render(colour);
}

std::string other_data_line(const std::vector<OtherData>& holders) {
  std::vector<std::string> parts;
  parts.reserve(holders.size());
  for (const OtherData& data : holders) parts.push_back(text("{} in {}", human_size(data.nbytes), data.path));
  return parts.empty() ? "" : wrapped(text("Outside tensors: {}.", listed(parts, 3)), 2) + '\n';
}

void write_row(JsonWriter& json, const TensorRow& row) {
  json.field("path", row.path).field("kind", to_string(row.kind));
  json.field("dtype", to_string(row.dtype)).key("shape").begin_array();
  for (const std::int64_t size : row.shape) size < 0 ? json.null() : json.value(size);
  json.end_array().field("device", row.device.str()).field("nbytes", row.nbytes).key("storage");
  row.storage ? json.value(*row.storage) : json.null();
  if (!row.statistics) return;
  const Statistics& found = *row.statistics;
  for (const auto& [name, number] : {std::pair("min", found.min), {"max", found.max}, {"mean", found.mean}})
    number ? json.key(name).real(*number) : json.key(name).null();
  json.field("nans", found.nans).field("infinities", found.infinities);
}

}  // namespace
}  // namespace detail

std::string_view to_string(TensorKind kind) {
  constexpr auto kNames = std::to_array<std::string_view>(
      {"dense", "sparse", "quantized", "nested", "meta", "wrapper", "storage"});
  return kNames.at(static_cast<std::size_t>(kind));
}

std::string_view to_string(Role role) {
  constexpr auto kNames = std::to_array<std::string_view>(
      {"parameter", "buffer", "unregistered", "optimizer_state", "bookkeeping", "gradient"});
  return kNames.at(static_cast<std::size_t>(role));
}

std::string to_text(const Inventory& inventory, bool colour) {
  return to_text(inventory, ListOptions{.colour = colour});
}

std::string to_text(const Inventory& inventory, const ListOptions& options) {
  using namespace detail;
  const TextWidthScope fitted(options.width);
  if (options.depth && !options.by_dtype) return subtrees_as_text(inventory, options);
  if (inventory.tensors.empty()) return other_data_line(inventory.other_data) + "0 tensors\n";
  const ListLayout layout(inventory, options);
  const std::vector<DTypeTotal> dtypes = totals_by_dtype(inventory.tensors, layout.users);
  std::string out = options.by_dtype ? dtype_table(dtypes, options.colour)
                                     : tabulate(inventory, layout, options.fold).render(options.colour);
  if (options.fold && !options.by_dtype && dtypes.size() > 1) out += dtype_line(dtypes);
  out += other_data_line(inventory.other_data);
  return out +=
         styled(wrapped(totals(inventory.tensors, layout.users), 2), Style::bold, options.colour) + '\n';
}

std::string to_json(const Inventory& inventory) { return to_json(inventory, {}); }

std::string to_json(const Inventory& inventory, const ListOptions& options) {
  using namespace detail;
  if (options.depth && !options.by_dtype) return subtrees_as_json(inventory, options);
  const ListLayout layout(inventory, options);
  JsonWriter json;
  json.begin_object()
      .field("format", inventory.format)
      .key(options.by_dtype ? "dtypes" : "tensors")
      .begin_array();
  if (options.by_dtype) {
    for (const DTypeTotal& total : totals_by_dtype(inventory.tensors, layout.users)) {
      json.begin_object().field("dtype", to_string(total.dtype)).field("tensors", total.tensors);
      json.field("nbytes", total.nbytes).end_object();
    }
  } else {
    for (const ListLine& line : layout.lines) {
      write_row(json.begin_object(), *line.row);
      if (options.fold) json.field("count", line.count);
      json.end_object();
    }
  }
  return json.end_array().end_object().finish();
}

}  // namespace ferry
