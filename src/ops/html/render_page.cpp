// Puts a Page into the markup. Text from a checkpoint stays text for three reasons: it travels as JSON that
// holds no `<`, the scripts set only `textContent`, and the page's policy lets no other script or style
// apply, nothing load, and no script write markup.
#include <algorithm>
#include <map>
#include <span>

#include "base/json_writer.h"
#include "base/text.h"
#include "kernels/sha256.h"
#include "ops/html/assets.h"
#include "ops/html/page.h"

namespace ferry::detail {
namespace {

std::string replace_all(std::string_view rest, char from, std::string_view to) {
  std::string out;
  for (std::size_t at = rest.find(from); at != rest.npos; at = rest.find(from)) {
    out.append(rest.substr(0, at)).append(to);
    rest.remove_prefix(at + 1);
  }
  return out.append(rest);
}

/// The result is for the content of an element, not for an attribute.
std::string element_text(std::string_view content) {
  return replace_all(replace_all(content, '&', "&amp;"), '<', "&lt;");
}

/// Returns the name by which a Content-Security-Policy allows `source`, which is its SHA-256 in base64.
std::string policy_hash(std::string_view source) {
  constexpr std::string_view kDigits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  Sha256 hash;
  hash.update(std::as_bytes(std::span(source)));
  std::string digits;
  unsigned bits = 0;
  unsigned count = 0;
  for (const std::uint8_t byte : hash.digest()) {
    bits = bits << 8U | byte;
    for (count += 8; count >= 6; count -= 6) digits += kDigits[bits >> (count - 6) & 63U];
  }
  return text("sha256-{}{}=", digits, kDigits[bits << (6 - count) & 63U]);
}

/// Writes each leaf as an array, whose texts other than the path are positions in `texts`. That makes the
/// page of a large model a third of the size.
void write_leaves(JsonWriter& json, const std::vector<Page::Leaf>& leaves) {
  std::map<std::string, std::size_t> positions;
  std::vector<std::string_view> texts;
  const auto write_text = [&](const std::string& content) {
    const auto [found, is_new] = positions.try_emplace(content, texts.size());
    if (is_new) texts.emplace_back(found->first);
    json.value(found->second);
  };
  json.key("leaves").begin_array();
  for (const Page::Leaf& leaf : leaves) {
    json.begin_array().value(leaf.path).value(leaf.nbytes).value(leaf.tensors);
    leaf.device ? write_text(escaped(leaf.device->str())) : static_cast<void>(json.null());
    write_text(leaf.type);
    write_text(leaf.note);
    json.end_array();
  }
  json.end_array().strings("texts", texts);
}

void write_findings(JsonWriter& json, const Page::Findings& findings) {
  json.begin_object().field("noun", findings.noun).field("remark", findings.remark);
  json.key("entries").begin_array();
  for (const Page::Finding& entry : findings.entries)
    json.begin_array().value(entry.leaf).value(entry.text).end_array();
  json.end_array().end_object();
}

std::string page_data(const Page& page) {
  JsonWriter json;
  json.begin_object().field("format", page.format);
  write_leaves(json, page.leaves);
  write_findings(json.key("strays"), page.strays);
  json.key("otherFindings").begin_array();
  for (const Page::Findings& findings : page.other_findings) write_findings(json, findings);
  json.end_array().key("fixes").begin_array();
  for (const DeviceReport::Fix& fix : page.fixes)
    json.begin_object().field("purpose", fix.purpose).field("command", fix.command).end_object();
  json.end_array().field("obstacle", page.obstacle).field("scope", page.scope).strings("gaps", page.gaps);
  return replace_all(json.end_object().finish(), '<', "\\u003c");
}

}  // namespace

std::string render_page(const Page& page) {
  const std::map<std::string_view, std::string> slots{{"title", element_text(page.title)},
                                                      {"plain_text", element_text(page.plain_text)},
                                                      {"style", std::string(kPageStyle)},
                                                      {"style_hash", policy_hash(kPageStyle)},
                                                      {"script", std::string(kPageScript)},
                                                      {"script_hash", policy_hash(kPageScript)},
                                                      {"data", page_data(page)}};
  // What has been put into a slot is not searched for slots.
  std::string out;
  std::string_view rest = kPageMarkup;
  for (std::size_t start = rest.find("{{"); start != rest.npos; start = rest.find("{{")) {
    const std::size_t end = rest.find("}}", start);
    out.append(rest.substr(0, start)).append(slots.at(rest.substr(start + 2, end - start - 2)));
    rest.remove_prefix(end + 2);
  }
  return out.append(rest);
}

}  // namespace ferry::detail
