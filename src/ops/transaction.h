// A transaction records changes to a document, and undoes them on destruction unless it was committed.
#pragma once

#include <functional>
#include <span>
#include <utility>
#include <vector>

#include "graph/graph.h"

namespace ferry::detail {

class Transaction {
 public:
  Transaction() = default;
  Transaction(const Transaction&) = delete;
  Transaction& operator=(const Transaction&) = delete;
  ~Transaction() {
    for (; !undo_.empty(); undo_.pop_back()) undo_.back()();
  }

  /// `place` must outlive the transaction.
  template <typename T>
  void assign(T& place, T value) {
    undo_.emplace_back([&place, old = place]() mutable { place = std::move(old); });
    place = std::move(value);
  }

  /// Replaces one item of a container. A reference to the item would not outlast assign_items().
  void assign_item(Graph& graph, NodeId container, std::size_t position, NodeId item) {
    const NodeId old = std::exchange(graph.items(container)[position], item);
    undo_.emplace_back([&graph, container, position, old] { graph.items(container)[position] = old; });
  }

  /// Replaces a container's items, and keeps its node id.
  void assign_items(Graph& graph, NodeId container, std::span<const NodeId> items) {
    const NodeId old = graph.add_container(graph.kind(container), graph.items(container));
    undo_.emplace_back([&graph, container, old] { graph.replace(container, old); });
    graph.replace(container, graph.add_container(graph.kind(container), items));
  }

  void commit() { undo_.clear(); }

 private:
  std::vector<std::function<void()>> undo_;
};

}  // namespace ferry::detail
