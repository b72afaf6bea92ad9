// The content of an HTML page about devices. The engine makes every judgement, and the page's scripts only
// group, draw and search.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "graph/document.h"
#include "tensorferry/device_report.h"

namespace ferry::detail {

/// Its texts are already escaped as for a terminal, so none has an invisible or direction-changing character.
struct Page {
  /// A leaf is a tensor, a value that names a device, or other data.
  struct Leaf {
    std::string path;
    std::uint64_t nbytes = 0;  ///< This is its share of the whole, in which each storage counts once.
    std::size_t tensors = 0;
    std::optional<Device> device{};
    std::string type{};  ///< This is a phrase such as "float32 [3, 4]".
    std::string note{};
  };
  struct Finding {
    std::size_t leaf;
    std::string text;
  };
  /// Holds the findings of one kind.
  struct Findings {
    std::string_view noun;
    std::string_view remark;
    std::vector<Finding> entries{};
  };

  std::string title;
  std::string format;
  std::vector<Leaf> leaves{};
  Findings strays{"stray", "A stray is away from its weights."};
  std::vector<Findings> other_findings{};
  std::vector<DeviceReport::Fix> fixes{};
  std::string obstacle{};
  std::vector<std::string> gaps{};  ///< Each names something that may hold strays but was not examined.
  std::string scope{};              ///< This says what such a page never covers.
  std::string plain_text{};         ///< A reader without JavaScript sees this.
};

/// Returns the whole HTML document.
[[nodiscard]] std::string render_page(const Page& page);

/// Throws unless a page about `document` may take the place of whatever is at `path`.
void check_page_target(const Document& document, const std::filesystem::path& path);

/// Replaces `path`, which may be a URL, atomically.
void write_page(const std::string& html, const std::filesystem::path& path);

}  // namespace ferry::detail
