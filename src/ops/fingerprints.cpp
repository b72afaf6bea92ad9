#include "ops/fingerprints.h"

#include <algorithm>
#include <charconv>
#include <cstring>
#include <nlohmann/json.hpp>

#include "base/dtype_table.h"
#include "base/fail.h"
#include "base/limits.h"
#include "graph/tensor_values.h"
#include "graph/values.h"
#include "io/filters.h"
#include "ops/verify.h"

namespace ferry::detail {
namespace {

constexpr int kFingerprintsVersion = 1;

[[noreturn]] void fail_unreadable_entry(std::string_view subject, std::string_view reason) {
  fail(ErrorKind::damaged, text("{} cannot be read: {}.", subject, reason),
       "Load it as it was saved, with its values.");
}

/// Returns each element as one byte. A script that casts a whole state dict keeps the values of these small
/// integers, so the entry may have any dtype of real numbers.
std::string elements_as_bytes(const Document& document, const Tensor& tensor) {
  std::string bytes(element_count(tensor.shape), '\0');
  if (bytes.empty()) return bytes;
  const bool is_float = is_castable(tensor.dtype);
  Blob blob = row_major_values(document, tensor).blob;
  if (is_float && tensor.dtype != DType::float32)
    blob.filter = chain(blob.filter, cast_filter(tensor.dtype, DType::float32));
  std::vector<std::byte> elements(blob.size());
  std::byte* const destination = elements.data();
  require_intact(document, {&tensor.storage, 1});
  read_storages(document, {&tensor.storage, 1}, {&blob, 1}, {&destination, 1}, {.verify = false});
  for (std::size_t i = 0; i < bytes.size(); ++i) {
    if (is_float) {
      float value = 0;
      std::memcpy(&value, &elements[i * sizeof value], sizeof value);
      bytes[i] = value > 0 && value < 128 ? static_cast<char>(value) : '\0';
    } else {
      bytes[i] = std::to_integer<char>(elements[i * item_size(tensor.dtype)]);  // Blobs are little-endian.
    }
  }
  return bytes;
}

// Release 0.1.0 wrote names with lone surrogates as Python's json module does, which the JSON library
// refuses. They pass through it as the noncharacter U+FFFF followed by their four digits.

std::string hide_lone_surrogates(std::string_view json) {
  const auto escape_at = [json](std::size_t at) {
    unsigned code = 0;
    if (at + 6 <= json.size() && json.substr(at, 2) == "\\u")
      std::from_chars(&json[at + 2], &json[at + 2] + 4, code, 16);
    return code;
  };
  std::string hidden;
  for (std::size_t at = 0, size = 0; at < json.size(); at += size) {
    const unsigned code = escape_at(at);
    const bool is_pair = code >> 10U == 0xD800 >> 10U && escape_at(at + 6) >> 10U == 0xDC00 >> 10U;
    size = is_pair ? 12 : json[at] == '\\' ? 2 : 1;
    const bool hides = !is_pair && (code >> 11U == 0xD800 >> 11U || code == 0xFFFF);
    hidden += hides ? "\\uffff" : json.substr(at, size);
  }
  return hidden;
}

std::string restore_lone_surrogates(std::string name) {
  constexpr std::string_view kMark = "\xEF\xBF\xBF";
  for (std::size_t at = name.find(kMark); at != std::string::npos && at + 7 <= name.size();
       at = name.find(kMark, at + 1)) {
    unsigned code = 0;
    std::from_chars(&name[at + 3], &name[at + 7], code, 16);
    std::string character;
    append_code_point(character, code);
    name.replace(at, 7, character);
  }
  return name;
}

}  // namespace

std::string fingerprint_header(std::string_view dtype, Dims shape) {
  return text("{}{}", dtype, shape_text(shape));
}

std::string to_fingerprint(const Sha256& hash) {
  std::string digits;
  for (const std::uint8_t byte : hash.digest()) digits += text("{:02x}", byte);
  return digits.substr(0, kFingerprintDigits);
}

std::string encode_fingerprints(std::span<const std::pair<std::string, std::string>> pairs) {
  const auto in_ascii = [](const std::string& utf8) { return nlohmann::json(utf8).dump(-1, ' ', true); };
  std::string items;
  for (const auto& [name, fingerprint] : pairs)
    items += text("{}{}:{}", items.empty() ? "" : ",", in_ascii(name), in_ascii(fingerprint));
  return text(R"({{"version":{},"sha256":{{{}}}}})", kFingerprintsVersion, items);
}

Fingerprints decode_fingerprints(std::string_view bytes, std::string_view subject) {
  nlohmann::json entry = nlohmann::json::parse(hide_lone_surrogates(bytes), nullptr, false);
  if (!entry.contains("version") || !entry["version"].is_primitive())
    fail_unreadable_entry(subject, "it is not a JSON object with a version");
  if (entry["version"] != kFingerprintsVersion) {
    fail(ErrorKind::format,
         text("{} has the unknown version {}.", subject, entry["version"].dump(-1, ' ', true)),
         "Update tensorferry.");
  }
  if (!entry.contains("sha256")) return {};
  const nlohmann::json& table = entry["sha256"];
  if (!table.is_object() ||
      !std::all_of(table.begin(), table.end(), [](const auto& item) { return item.is_string(); }))
    fail_unreadable_entry(subject, "it does not map names to fingerprints");
  Fingerprints fingerprints;
  for (const auto& item : table.items())
    fingerprints.emplace(restore_lone_surrogates(item.key()), item.value().get<std::string>());
  return fingerprints;
}

Fingerprints read_fingerprints(const Document& document, NodeId node, std::string_view path) {
  const Graph& graph = document.graph;
  const std::string subject = text("{} of {}", path, document.name);
  if (!graph.is(node, Kind::tensor) || graph.tensor(node).kind != TensorKind::dense)
    fail_unreadable_entry(subject, "it is not a dense tensor");
  const Tensor& tensor = graph.tensor(node);
  if (!is_castable(tensor.dtype) && facts(tensor.dtype).family != Family::integer)
    fail_unreadable_entry(subject, text("it has the dtype {}", to_string(tensor.dtype)));
  if (element_count(tensor.shape) > kMaxJsonBytes)
    fail_limit(subject, text("it is JSON of more than {}", counted(kMaxJsonBytes, "byte")));
  return decode_fingerprints(elements_as_bytes(document, tensor), subject);
}

}  // namespace ferry::detail
