#include "formats/safetensors/header.h"

#include <limits>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "base/limits.h"

namespace ferry::detail {
namespace {

using Json = nlohmann::json;

/// Receives the SAX parser's events. Depth 1 holds the names, depth 2 a tensor's fields, depth 3 their
/// numbers. Returning false stops the parser.
class HeaderEvents {
 public:
  explicit HeaderEvents(SafetensorsHeader& header) : header_(header) {}

  bool key(std::string& key) {
    if (depth_ == 2) field_ = key;
    if (depth_ != 1) return true;
    field_.clear();
    in_metadata_ = key == "__metadata__";
    if (!in_metadata_) header_.tensors.push_back({.name = key});
    return true;
  }

  bool string(std::string& value) {
    if (depth_ == 2 && in_metadata_) {
      header_.metadata.emplace_back(field_, value);
    } else if (depth_ == 2 && field_ == "dtype") {
      header_.tensors.back().dtype = value;
    } else {
      return is_ignored();
    }
    return true;
  }

  bool number_unsigned(std::uint64_t value) {
    if (is_ignored()) return true;
    if (depth_ != 3 || value > std::numeric_limits<std::int64_t>::max()) return false;
    SafetensorsHeader::Tensor& tensor = header_.tensors.back();
    std::vector<std::int64_t>& numbers = field_ == "shape" ? tensor.shape : tensor.offsets;
    numbers.push_back(static_cast<std::int64_t>(value));
    return numbers.size() <= kMaxDimensions;
  }

  bool start_array(std::size_t /*size*/) {
    if (is_ignored()) return ++depth_ < kMaxNesting;
    if (depth_++ != 2 || in_metadata_ || field_ == "dtype") return false;
    if (field_ == "shape") header_.tensors.back().has_shape = true;
    return true;
  }

  bool start_object(std::size_t /*size*/) { return (depth_ < 2 || is_ignored()) && ++depth_ < kMaxNesting; }
  bool end_object() { return depth_-- > 0; }
  bool end_array() { return end_object(); }
  bool null() const { return is_ignored() || (depth_ == 1 && in_metadata_); }
  bool boolean(bool /*value*/) const { return is_ignored(); }
  bool number_integer(std::int64_t /*value*/) const { return is_ignored(); }
  bool number_float(double /*value*/, const std::string& /*text*/) const { return is_ignored(); }
  static bool binary(Json::binary_t& /*value*/) { return false; }
  static bool parse_error(std::size_t /*at*/, const std::string& /*token*/,
                          const Json::exception& /*error*/) {
    return false;
  }

 private:
  /// Fields of a tensor that the format does not define are ignored, as in the safetensors library.
  [[nodiscard]] bool is_ignored() const {
    return depth_ >= 2 && !in_metadata_ && field_ != "dtype" && field_ != "shape" && field_ != "data_offsets";
  }

  SafetensorsHeader& header_;
  std::uint64_t depth_ = 0;
  std::string field_;
  bool in_metadata_ = false;
};

}  // namespace

SafetensorsHeader parse_safetensors_header(std::string_view json, std::string_view file) {
  SafetensorsHeader header;
  HeaderEvents events(header);
  if (Json::sax_parse(json, &events)) return header;
  fail_damaged(file, header.tensors.empty() ? "its safetensors header is malformed"
                                            : text("its safetensors header is malformed at or after {}",
                                                   escaped(header.tensors.back().name)));
}

std::vector<Tie> parse_ties(std::string_view json, std::string_view file) {
  const auto malformed = [file] { fail_damaged(file, "its record of tied tensors is malformed"); };
  const Json rows = Json::parse(
      json,
      [&](int depth, Json::parse_event_t event, Json& /*value*/) {
        if (depth > 2 || event == Json::parse_event_t::object_start) malformed();
        return true;
      },
      false);
  if (!rows.is_array()) malformed();
  std::vector<Tie> ties;
  for (const Json& row : rows) {
    if (!row.is_array() || row.size() != 3 || !row[0].is_string() || !row[1].is_string() ||
        !row[2].is_number_unsigned()) {
      malformed();
    }
    ties.push_back({row[0].get<std::string>(), row[1].get<std::string>(), row[2].get<std::uint64_t>()});
  }
  return ties;
}

std::string ties_json(const std::vector<Tie>& ties) {
  std::string out = "[";
  for (const Tie& tie : ties) {
    out += text("{}[{},{},{}]", out.size() > 1 ? "," : "", json_string(tie.name), json_string(tie.target),
                tie.position);
  }
  return out + "]";
}

std::string json_string(std::string_view utf8) { return Json(utf8).dump(); }

}  // namespace ferry::detail
