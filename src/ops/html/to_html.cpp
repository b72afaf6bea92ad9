// Decides what the page of an inventory or a device report says.
#include <algorithm>
#include <set>
#include <unordered_map>

#include "base/paths.h"
#include "base/text.h"
#include "base/unexamined.h"
#include "graph/path.h"
#include "ops/html/page.h"
#include "tensorferry/html.h"

namespace ferry {
namespace detail {
namespace {

/// Divides each storage among the rows that view it, so that the leaves add up to the stored bytes. Each row
/// takes its own size while any is left, and the first one also takes what no row uses.
void share_out_storages(const std::vector<TensorRow>& rows, std::vector<Page::Leaf>& leaves) {
  struct Account {
    std::size_t first_row;
    std::uint64_t left;
  };
  std::unordered_map<std::uint32_t, Account> accounts(rows.size());
  for (std::size_t i = 0; i < rows.size(); ++i) {
    const TensorRow& row = rows[i];
    if (!row.storage) continue;
    Account& account = accounts.try_emplace(*row.storage, Account{i, row.storage_nbytes}).first->second;
    leaves[i].nbytes = std::min(row.nbytes, account.left);
    account.left -= leaves[i].nbytes;
    if (account.first_row != i) {
      leaves[i].note =
          text("{}, shares storage with {}", human_size(row.nbytes), leaves[account.first_row].path);
    } else if (row.kind == TensorKind::dense && row.nbytes < row.storage_nbytes) {
      leaves[i].note = text("views {} of {}", human_size(row.nbytes), human_size(row.storage_nbytes));
    }
  }
  for (const auto& [storage, account] : accounts) leaves[account.first_row].nbytes += account.left;
}

/// Returns a leaf for each row, in the same order.
std::vector<Page::Leaf> tensor_leaves(const Inventory& inventory) {
  std::vector<Page::Leaf> leaves;
  leaves.reserve(inventory.tensors.size());
  for (const TensorRow& row : inventory.tensors) {
    std::string type = text("{} {}", to_string(row.dtype), shape_text(row.shape));
    if (row.kind != TensorKind::dense && row.kind != TensorKind::meta)
      type.append(", ").append(to_string(row.kind));
    // In a file roles are only inferred, so they are shown for live objects alone.
    if (inventory.format.empty()) type += text(", {}{}", to_string(row.role), row.saved ? "" : ", not saved");
    leaves.push_back({escaped(row.path), row.storage_nbytes, 1, row.device, std::move(type)});
  }
  share_out_storages(inventory.tensors, leaves);
  return leaves;
}

std::string stray_text(const Device& device, const Device& home) {
  return text("on {}, belongs on {}", escaped(device.str()), escaped(home.str()));
}

/// Finds the leaves that a report's findings are about, and adds those that the page lacks.
class LeafFinder {
 public:
  explicit LeafFinder(std::vector<Page::Leaf>& leaves) : leaves_(leaves) {
    for (std::size_t i = 0; i < leaves.size(); ++i) by_path_.try_emplace(leaves[i].path, i);
  }

  std::size_t find_or_add(const std::string& path, const std::optional<Device>& device, std::string type) {
    std::string shown = escaped(path);
    if (const std::optional<std::size_t> found = find(shown)) return *found;
    if (const std::optional<std::size_t> found = find_in_member(shown)) return *found;
    leaves_.push_back({.path = std::move(shown), .device = device, .type = std::move(type)});
    return leaves_.size() - 1;
  }

 private:
  [[nodiscard]] std::optional<std::size_t> find(const std::string& path) const {
    const auto found = by_path_.find(path);
    return found == by_path_.end() ? std::nullopt : std::optional(found->second);
  }

  /// Looks for `path` below each ending of the file name `member`, and returns the match of the longest.
  [[nodiscard]] std::optional<std::size_t> find_below(std::string_view member, std::string path) const {
    std::optional<std::size_t> best;
    while (!member.empty()) {
      const std::size_t slash = member.find_last_of(kPathSeparators);
      std::string key;
      append_segment(key, Segment::name(member.substr(slash + 1)));
      path = text("{}/{}", key, path);
      if (const std::optional<std::size_t> found = find(path)) best = found;
      member = member.substr(0, slash == member.npos ? 0 : slash);
    }
    return best;
  }

  /// A folder's report calls a stray "PATH of FILE". Its inventory lists that under the file's path within
  /// the folder, or a subfolder's, or under PATH alone for the folder's own weights.
  [[nodiscard]] std::optional<std::size_t> find_in_member(const std::string& name) const {
    constexpr std::string_view kOf = " of ";
    for (std::size_t of = name.find(kOf); of != name.npos; of = name.find(kOf, of + 1)) {
      const std::string path = name.substr(0, of);
      const std::string file = name.substr(of + kOf.size());
      std::optional<std::size_t> found = find_below(file, path);
      if (!found) found = find_below(file.substr(0, file.find_last_of(kPathSeparators)), path);
      if (!found) found = find(path);
      if (found) return found;
    }
    return std::nullopt;
  }

  std::vector<Page::Leaf>& leaves_;
  std::unordered_map<std::string, std::size_t> by_path_;
};

void add_sections(const DeviceReport& report, Page& page) {
  for (const DeviceReport::Usage& usage : report.devices) {
    for (const DeviceReport::Section& section : usage.sections) {
      page.leaves.push_back({escaped(section.path), section.nbytes, section.tensors, usage.device,
                             counted(section.tensors, "tensor")});
    }
  }
}

/// `total` is the size of all data outside tensors, if that is known. As in the text, the small values count
/// only beside large ones.
void add_other_data(const std::vector<OtherData>& holders, std::uint64_t total, Page& page) {
  Page::Findings large{"large value", "This is data outside tensors, which ferry show describes."};
  for (const OtherData& holder : holders) {
    large.entries.push_back({page.leaves.size(), human_size(holder.nbytes)});
    page.leaves.push_back(
        {.path = escaped(holder.path), .nbytes = holder.nbytes, .type = "data outside tensors"});
    total -= std::min(total, holder.nbytes);
  }
  page.other_findings.push_back(std::move(large));
  if (!holders.empty() && total > 0)
    page.leaves.push_back({.path = "<small values>", .nbytes = total, .type = "data outside tensors"});
}

void add_report_findings(const DeviceReport& report, Page& page) {
  LeafFinder finder(page.leaves);
  for (const DeviceReport::Stray& stray : report.strays) {
    page.strays.entries.push_back(
        {finder.find_or_add(stray.path, stray.device, "tensor"), stray_text(stray.device, stray.belongs_on)});
  }
  const auto add_mentions = [&](const std::vector<DeviceReport::Mention>& mentions, Page::Findings findings,
                                const char* type) {
    for (const auto& [path, device] : mentions)
      findings.entries.push_back({finder.find_or_add(path, device, type), "names " + escaped(device.str())});
    page.other_findings.push_back(std::move(findings));
  };
  add_mentions(report.device_values,
               {"stored torch.device value", "An accelerator here follows --map and --to."}, "torch.device");
  add_mentions(report.device_strings,
               {"device string", "Text follows --map and --to only with --map-strings."}, "device string");
  Page::Findings views{"small view", "A view is saved with its whole storage."};
  for (const DeviceReport::SmallView& view : report.small_views) {
    views.entries.push_back(
        {finder.find_or_add(view.path, std::nullopt, "tensor"),
         text("uses {} of {}", human_size(view.nbytes), human_size(view.storage_nbytes))});
  }
  page.other_findings.push_back(std::move(views));
}

/// A move is offered only if it would move the strays and nothing else.
void add_live_advice(const std::vector<TensorRow>& rows, Page& page) {
  Page::Findings missed{"unregistered tensor", "Module.to() misses these, and no state_dict() has them."};
  std::set<Device> homes;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    const TensorRow& row = rows[i];
    if (row.role == Role::unregistered && !row.saved)
      missed.entries.push_back({i, "on " + escaped(row.device.str())});
    if (row.belongs_on || row.role != Role::bookkeeping) homes.insert(row.belongs_on.value_or(row.device));
  }
  page.other_findings.push_back(std::move(missed));
  if (page.strays.entries.empty() || homes.size() != 1) return;
  page.fixes.push_back(
      {.purpose = "To put the strays with their weights, given a list of the audited objects",
       .edits = {},
       .command = text("ferry.to(objects, \"{}\")", escaped(homes.begin()->str()))});
}

}  // namespace
}  // namespace detail

std::string to_html(const DeviceReport& report, const Inventory& inventory) {
  detail::Page page{.title = report.name,
                    .format = report.format,
                    .leaves = detail::tensor_leaves(inventory),
                    .fixes = report.fixes,
                    .obstacle = report.obstacle,
                    .gaps = report.unexamined,
                    .scope = "The tensors' values and checksums were not read.",
                    .plain_text = to_text(report)};
  if (page.leaves.empty()) detail::add_sections(report, page);
  detail::add_report_findings(report, page);
  detail::add_other_data(report.other_data, report.other_nbytes, page);
  if (!report.partial.empty()) page.gaps.push_back(detail::rank_part_clause("This", report.partial));
  return detail::render_page(page);
}

std::string to_html(const Inventory& inventory) {
  const bool is_live = inventory.format.empty();
  detail::Page page{.title = is_live ? "Live objects" : "Tensors",
                    .format = inventory.format,
                    .leaves = detail::tensor_leaves(inventory),
                    .scope = "The tensors' values were not read.",
                    .plain_text = "This page needs JavaScript. Print the inventory for a table."};
  for (std::size_t i = 0; i < inventory.tensors.size(); ++i) {
    if (const TensorRow& row = inventory.tensors[i]; row.belongs_on)
      page.strays.entries.push_back({i, detail::stray_text(row.device, *row.belongs_on)});
  }
  detail::add_other_data(inventory.other_data, 0, page);
  if (is_live) {
    detail::add_live_advice(inventory.tensors, page);
  } else {
    page.gaps.emplace_back(
        "Anything not listed here. The checkpoint's device_report() covers the rest, and offers fixes");
  }
  return detail::render_page(page);
}

}  // namespace ferry
