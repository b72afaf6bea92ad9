// Sums up the values of tensors while their storages are being read and verified.
//
// A tensor that covers one range of its storage, in whatever order, is summed up as that range passes by.
// Only a view with gaps or overlaps is read again afterwards.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <tuple>
#include <vector>

#include "graph/document.h"
#include "graph/numpy.h"
#include "kernels/summary.h"
#include "tensorferry/progress.h"

namespace ferry::detail {

class ValueScan {
 public:
  enum class Goal : std::uint8_t {
    statistics,
    non_finite,  ///< Only the counts are wanted, so integers need no look.
  };

  /// `nodes` are tensors and bare storages.
  ValueScan(const Document& document, std::span<const NodeId> nodes, Goal goal);

  /// Returns the storages whose bytes observe() has to be given.
  [[nodiscard]] std::vector<StorageId> storages() const;

  /// This is a BlobObserver for those storages. It ignores any other.
  void observe(std::size_t storage, std::uint64_t offset, std::span<const std::byte> bytes);

  /// Reads the views that could not be observed. Call it once, after the storages were read.
  void finish(const Progress& progress);

  /// Returns the statistics of `nodes[index]`. A meta tensor and a wrapper have none. Nor has a view that
  /// repeats its elements so often that reading it would not end.
  [[nodiscard]] std::optional<Statistics> result(std::size_t index) const;

 private:
  /// Describes a dense view. Tied tensors share one.
  struct View {
    StorageId storage;
    DType dtype;
    Extent range{};
    std::uint64_t reach = 0;         ///< No view of its storage that starts before it ends later than this.
    std::vector<Summary> parts{};    ///< Each belongs to one thread.
    std::optional<Tensor> gapped{};  ///< This is set if it is not simply its range.
    bool is_unread = false;
  };
  /// Says that a node has each element of a view `times` times.
  struct Use {
    std::size_t view;
    std::uint64_t times;
    bool gives_range;  ///< If false, only its NaNs and infinities count.
  };

  void add_node(NodeId node);
  void add_tensor(Tensor tensor, bool gives_range);
  std::size_t add_range(StorageId storage, DType dtype, Extent range);
  static void add_to(View& view, std::uint64_t offset, std::span<const std::byte> bytes);

  const Document& document_;
  Goal goal_;
  std::vector<NodeId> nodes_;
  std::vector<View> views_;
  std::vector<Use> uses_;
  std::vector<std::size_t> first_use_;  ///< Those of a node end where the next node's start.
  /// This lists the views that are ranges, by storage and start.
  std::map<std::tuple<StorageId, std::uint64_t, std::uint64_t, DType>, std::size_t> ranges_;
  Graph dimensions_;  ///< It only keeps the shapes of gapped views.
};

/// Sums up a numpy array whose dtype PyTorch has too.
[[nodiscard]] Summary summarize_array(const Document& document, const NumpyValue& array);

/// Lists the tensors that `selectors` select, or all of them, with their statistics.
[[nodiscard]] Inventory make_statistics(const Document& document, std::span<const std::string> selectors,
                                        const Progress& progress);

}  // namespace ferry::detail
