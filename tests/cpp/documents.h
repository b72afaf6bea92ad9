// Small documents for the tests of the layers above the I/O path.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>
#include <string_view>
#include <vector>

#include "formats/formats.h"
#include "graph/outline.h"
#include "graph/values.h"
#include "ops/write_output.h"
#include "string_sink.h"

namespace ferry::detail {

/// Adds values to a document in few words.
struct Builder {
  Document document;
  Graph& graph = document.graph;

  Builder() { document.name = "test.pt"; }

  /// A float32 vector of 0, 1, 2... on a storage of its own.
  NodeId tensor(std::int64_t size, std::string_view device = "cpu") {
    std::string bytes;
    for (std::int64_t i = 0; i < size; ++i) {
      const auto value = static_cast<float>(i);
      bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
    }
    const Blob blob{.source = memory_source(document.name, bytes), .stored_size = bytes.size()};
    return view(document.add_storage({.blob = blob, .device = Device::from_tag(device)}), 0, {size}, {1});
  }

  NodeId view(StorageId storage, std::int64_t offset, const std::vector<std::int64_t>& shape,
              const std::vector<std::int64_t>& strides) {
    return graph.add_tensor(
        {.shape = graph.keep(shape), .strides = graph.keep(strides), .offset = offset, .storage = storage});
  }

  NodeId dict(const std::vector<std::pair<std::string, NodeId>>& pairs) {
    std::vector<NodeId> items;
    for (const auto& [key, value] : pairs) items.insert(items.end(), {graph.add_string(key), value});
    return graph.add_container(Kind::dict, items);
  }

  NodeId list(const std::vector<NodeId>& items) { return graph.add_container(Kind::list, items); }
};

inline std::string file_bytes(const Document& document, OutputFormat format = OutputFormat::torch) {
  StringSink sink;
  write_output(document, plan_output(document, format), sink);
  return sink.bytes;
}

inline Document open_bytes(std::string_view bytes) {
  return open_document(memory_source("test.pt", std::string(bytes)));
}

inline std::vector<std::string> all_paths(const Document& document) {
  const Outline outline(document);
  std::vector<std::string> paths;
  for (EntryId id = 1; id < outline.size(); ++id) paths.push_back(outline.path(id));
  return paths;
}

/// Matches a function that throws a ferry::Error of that kind, with that text.
inline auto throws_error(ErrorKind kind, const std::string& text) {
  using ::testing::Property;
  return ::testing::Throws<Error>(
      ::testing::AllOf(Property(&Error::kind, kind), Property(&Error::what, ::testing::HasSubstr(text))));
}

}  // namespace ferry::detail
