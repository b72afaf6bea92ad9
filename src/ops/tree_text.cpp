// Renders a Tree as text and as JSON.
#include <algorithm>

#include "base/unexamined.h"
#include "graph/path.h"
#include "tensorferry/tree.h"

namespace ferry {
namespace detail {
namespace {

constexpr std::size_t kLongestKey = 60;
/// The lines of deeper rows are not indented any further.
constexpr std::size_t kDeepestIndent = 20;
/// A plain value shows its size from this many bytes on.
constexpr std::uint64_t kNotableSize = 1024;

/// What is left of a row once its children that have rows are taken off.
struct Remainder {
  std::size_t omitted;
  std::uint64_t size;
  bool has_more_siblings;
  bool has_shown_children = false;
};

/// Returns, for each row, whether another row with the same parent follows it.
std::vector<bool> find_later_siblings(const std::vector<TreeRow>& rows) {
  std::vector<bool> has_sibling(rows.size());
  std::vector<bool> seen;
  for (std::size_t i = rows.size(); i-- > 0;) {
    seen.resize(rows[i].level + 1);
    has_sibling[i] = seen.back();
    seen.back() = true;
  }
  return has_sibling;
}

class TreeRenderer {
 public:
  std::string render(const Tree& tree, bool colour) && {
    const std::vector<bool> has_sibling = find_later_siblings(tree.rows);
    for (std::size_t i = 0; i < tree.rows.size(); ++i) {
      const TreeRow& row = tree.rows[i];
      close_down_to(row.level);
      const bool has_more = !open_.empty() && (has_sibling[i] || open_.back().omitted > 0);
      add_row(row, has_more);
      const std::uint64_t size = row.nbytes + row.other_nbytes;
      if (!open_.empty()) {
        open_.back().size -= std::min(open_.back().size, size);
        open_.back().has_shown_children = true;
      }
      open_.push_back({row.omitted, size, has_more});
    }
    close_down_to(0);
    return table_.render(colour);
  }

 private:
  [[nodiscard]] std::string branch_lines(bool has_more) const {
    if (open_.empty()) return {};
    std::string lines;
    for (std::size_t level = 1; level < std::min(open_.size(), kDeepestIndent); ++level)
      lines += open_[level].has_more_siblings ? "│ " : "  ";
    return lines + (has_more ? "├ " : "└ ");
  }

  void add_row(const TreeRow& row, bool has_more) {
    const std::uint64_t size = row.nbytes + row.other_nbytes;
    std::string summary = row.summary;
    if (row.kind != ItemKind::tensor && row.tensors > 0) summary += ", " + counted(row.tensors, "tensor");
    if (row.same_as) summary += ", the same as " + *row.same_as;
    table_.add(branch_lines(has_more) + (row.level == 0 ? row.key : shortened(row.key, kLongestKey)));
    table_.add(row.tensors > 0 || size >= kNotableSize ? human_size(size) : "");
    table_.add(summary, row.kind == ItemKind::tensor || row.kind == ItemKind::device ? Style::accent
                        : row.kind > ItemKind::device                                ? Style::faint
                                                                                     : Style::plain);
  }

  void close_down_to(std::size_t level) {
    for (; open_.size() > level; open_.pop_back()) {
      const Remainder& rest = open_.back();
      if (rest.omitted == 0 || !rest.has_shown_children) continue;
      table_.add(text("{}... {} more", branch_lines(false), grouped(rest.omitted)), Style::faint);
      table_.add(rest.size >= kNotableSize ? human_size(rest.size) : "").add("");
    }
  }

  Table table_{{Table::Align::left, Table::Align::right, Table::Align::left}};
  std::vector<Remainder> open_;
};

void write_value(JsonWriter& json, const TreeRow::Value& value) {
  if (const auto* flag = std::get_if<bool>(&value)) json.key("value").boolean(*flag);
  if (const auto* whole = std::get_if<std::int64_t>(&value)) json.field("value", *whole);
  if (const auto* real = std::get_if<double>(&value)) json.key("value").real(*real);
  if (const auto* string = std::get_if<std::string>(&value)) json.field("value", *string);
}

}  // namespace
}  // namespace detail

std::string to_text(const Tree& tree, bool colour) {
  using namespace detail;
  std::string out = text("{}: {}", styled(tree.name, Style::bold, colour), tree.format);
  if (!tree.rows.empty() && tree.rows.front().path == kRootPath) {
    const TreeRow& root = tree.rows.front();
    out += text(", {}, {}, and {} outside tensors", counted(root.tensors, "tensor"), human_size(root.nbytes),
                human_size(root.other_nbytes));
  }
  out += "\n\n" + TreeRenderer().render(tree, colour);
  const bool is_cut = std::ranges::any_of(tree.rows, [](const TreeRow& row) { return row.omitted > 0; });
  if (is_cut || !tree.unexamined.empty()) out += '\n' + unexamined_line(tree.unexamined);
  return is_cut ? out + "Some values are left out. To see them, name their path or pass --all.\n" : out;
}

std::string to_json(const Tree& tree) {
  detail::JsonWriter json;
  json.begin_object().field("format", tree.format).key("values").begin_array();
  for (const TreeRow& row : tree.rows) {
    json.begin_object().field("path", row.path).field("level", row.level).field("kind", to_string(row.kind));
    json.field("type", row.type_name).field("summary", row.summary);
    row.kind == ItemKind::none ? void(json.key("value").null()) : detail::write_value(json, row.value);
    json.field("tensors", row.tensors).field("nbytes", row.nbytes).field("other_nbytes", row.other_nbytes);
    if (row.omitted > 0) json.field("omitted", row.omitted);
    if (row.same_as) json.field("same_as", *row.same_as);
    json.end_object();
  }
  return json.end_array().strings("unexamined", tree.unexamined).end_object().finish();
}

}  // namespace ferry
