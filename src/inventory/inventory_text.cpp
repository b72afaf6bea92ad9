// Renders an inventory as text and as JSON.
#include <array>
#include <set>
#include <unordered_map>

#include "base/json_writer.h"
#include "base/table.h"
#include "base/text.h"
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

std::string notes_on(const TensorRow& row, const TensorRow& first_user) {
  std::string notes;
  const auto add = [&notes](std::string_view note) { notes.append(notes.empty() ? "" : "; ").append(note); };
  if (row.belongs_on) add("stray, belongs on " + escaped(row.belongs_on->str()));
  if (!row.saved) add(row.role == Role::unregistered ? "missed by .to(), not saved" : "not saved");
  if (row.kind != TensorKind::dense && row.kind != TensorKind::meta) add(to_string(row.kind));
  if (&first_user != &row) {
    const bool tied =
        row.nbytes == row.storage_nbytes && row.shape == first_user.shape && row.dtype == first_user.dtype;
    add((tied ? "tied to " : "shares storage with ") + shortened(first_user.path, kMaxNotedPathLength));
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

Table tabulate(const Inventory& inventory, const std::vector<const TensorRow*>& users) {
  // In a file roles are only inferred, so they are shown for live objects alone.
  const bool with_roles = inventory.format.empty();
  std::vector<std::string_view> headings{"PATH", "DTYPE", "SHAPE", "DEVICE", "SIZE", ""};
  if (with_roles) headings.insert(headings.begin() + 1, "ROLE");
  std::vector<Table::Align> aligns(headings.size(), Table::Align::left);
  aligns[aligns.size() - 2] = Table::Align::right;

  Table table(aligns);
  for (const std::string_view heading : headings) table.add(heading, Style::bold);
  for (std::size_t i = 0; i < users.size(); ++i) {
    const TensorRow& row = inventory.tensors[i];
    table.add(escaped(row.path));
    if (with_roles) table.add(to_string(row.role));
    table.add(to_string(row.dtype)).add(shape_text(row.shape));
    table.add(escaped(row.device.str()), style_of_device(row)).add(human_size(row.nbytes));
    table.add(escaped(notes_on(row, *users[i])), row.belongs_on ? Style::odd : Style::faint);
  }
  return table;
}

void write_row(JsonWriter& json, const TensorRow& row) {
  json.begin_object().field("path", row.path).field("kind", to_string(row.kind));
  json.field("dtype", to_string(row.dtype)).key("shape").begin_array();
  for (const std::int64_t size : row.shape) size < 0 ? json.null() : json.value(size);
  json.end_array().field("device", row.device.str()).field("nbytes", row.nbytes).key("storage");
  row.storage ? json.value(*row.storage) : json.null();
  json.end_object();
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
  if (inventory.tensors.empty()) return "0 tensors\n";
  const std::vector<const TensorRow*> users = detail::first_users(inventory.tensors);
  return detail::tabulate(inventory, users).render(colour) +
         detail::styled(detail::totals(inventory.tensors, users), detail::Style::bold, colour) + '\n';
}

std::string to_json(const Inventory& inventory) {
  detail::JsonWriter json;
  json.begin_object().field("format", inventory.format).key("tensors").begin_array();
  for (const TensorRow& row : inventory.tensors) detail::write_row(json, row);
  return json.end_array().end_object().finish();
}

}  // namespace ferry
