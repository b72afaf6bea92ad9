// Reads the arguments of one of PyTorch's rebuild calls, and checks their types.
#pragma once

#include <cstdint>
#include <string_view>

#include "graph/document.h"

namespace ferry::detail {

/// An argument of the wrong type, or a wrong number of arguments, throws ErrorKind::damaged.
class Arguments {
 public:
  /// `function` names the call in messages.
  Arguments(Document& document, std::string_view function, NodeId tuple);

  [[nodiscard]] Document& document() const { return document_; }
  [[nodiscard]] Graph& graph() const { return document_.graph; }
  [[nodiscard]] NodeId tuple() const { return tuple_; }
  [[nodiscard]] std::size_t size() const { return graph().items(tuple_).size(); }

  void expect(std::size_t fewest, std::size_t most) const;
  [[noreturn]] void malformed() const;

  [[nodiscard]] NodeId node(std::size_t index) const;
  [[nodiscard]] NodeId node(std::size_t index, Kind kind) const;
  [[nodiscard]] Arguments nested(std::size_t index) const { return {document_, function_, node(index)}; }
  [[nodiscard]] bool flag(std::size_t index) const;
  /// Returns an integer that is not negative.
  [[nodiscard]] std::int64_t count(std::size_t index) const;
  /// Returns sizes or strides, from a tuple, a list or a torch.Size.
  [[nodiscard]] Dims dims(std::size_t index) const;
  [[nodiscard]] DType dtype(std::size_t index) const;

 private:
  Document& document_;
  std::string_view function_;
  NodeId tuple_;
};

}  // namespace ferry::detail
