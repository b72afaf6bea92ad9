#include "formats/nested/collection.h"

#include <algorithm>
#include <vector>

#include "base/text.h"
#include "formats/nested/nested_input.h"

namespace ferry::detail {

Collection::Collection(Document& document) : document_(document), graph_(document.graph) {
  document.format = Format::collection;
  document.root = graph_.add_container(Kind::dict);
  document.has_checksums = true;
}

/// A key that is taken, or is not UTF-8, gets a spelling that is neither.
void Collection::put(NodeId dict, std::string_view key, NodeId value) {
  const std::string wanted = is_utf8(key) ? std::string(key) : escaped(key);
  std::string name = wanted;
  for (std::size_t number = graph_.items(dict).size() / 2; !keys_.emplace(dict, name).second; ++number)
    name = text("{} ({})", wanted, number);
  graph_.append(dict, std::vector{graph_.add_string(name), value});
}

NodeId Collection::dict_of(std::string_view folder) {
  NodeId dict = document_.root;
  while (!folder.empty()) {
    const std::string name(folder.substr(0, folder.find('/')));
    folder.remove_prefix(std::min(folder.size(), name.size() + 1));
    if (name.empty() || name == ".") continue;
    const auto [found, is_new] = folders_.try_emplace({dict, name}, kNoNode);
    if (is_new) put(dict, name, found->second = graph_.add_container(Kind::dict));
    dict = found->second;
  }
  return dict;
}

void Collection::take_notes(std::string_view path, const Document& member) {
  document_.has_checksums = document_.has_checksums && member.has_checksums;
  for (const std::string& part : unexamined_parts(member))
    document_.unexamined.push_back(text("{} of {}", part, escaped(path)));
  for (std::string& warning : input_warnings(member)) document_.warnings.push_back(std::move(warning));
  if (member.program) return;
  for (const Attachment& attachment : member.attachments)
    document_.attachments.push_back({text("{}/{}", path, attachment.name), attachment.blob});
}

std::shared_ptr<const Document> Collection::add(std::string_view path, Document member) {
  take_notes(path, member);
  const std::size_t start = path.rfind('/') + 1;
  const SourcePtr bytes = member.inputs.front();
  // A program is more than its objects, so it stays a file.
  const auto file = member.program ? nullptr : std::make_shared<const Document>(std::move(member));
  // NOLINTNEXTLINE(bugprone-use-after-move): it has been moved only if `file` is set.
  const NodeId value = file ? file->root : add_nested_file(document_, bytes, std::move(member));
  put(dict_of(path.substr(0, start)), path.substr(start), value);
  return file;
}

void Collection::add_keys(std::string_view folder, std::string_view name, Document member) {
  const std::string path = text("{}{}", folder, name);
  const NodeId mapping = graph_.mapping(member.root);
  const bool is_plain =
      graph_.is(member.root, Kind::dict) || graph_.is_call(member.root, "collections", "OrderedDict");
  if (mapping == kNoNode || !is_plain || member.program) return void(add(path, std::move(member)));
  take_notes(path, member);
  const NodeId dict = dict_of(folder);
  const std::span<const NodeId> pairs = graph_.items(mapping);
  for (std::size_t i = 0; i < pairs.size(); i += 2) {
    if (graph_.is(pairs[i], Kind::string)) keys_.emplace(dict, graph_.bytes(pairs[i]));
  }
  graph_.append(dict, pairs);
}

}  // namespace ferry::detail
