#include "inventory/other_data.h"

#include <algorithm>

#include "inventory/size_walk.h"
#include "io/buffer.h"

namespace ferry::detail {
namespace {

/// Data is large if it takes a hundredth of the file, within these bounds.
constexpr std::uint64_t kNeverLarge = 16 * kKiB;
constexpr std::uint64_t kAlwaysLarge = 16 * kMiB;

/// A container without tensors that has more holders than this is named in their place.
constexpr std::size_t kMostHoldersWithin = 4;

/// A holder is the innermost value with enough data that no holder within it accounts for.
class HolderFinder final : public SizeWalk {
 public:
  HolderFinder(const Document& document, std::span<const std::string> selectors,
               std::deque<std::string>& owned_text, std::uint64_t large)
      : SizeWalk(document, selectors, owned_text), large_(large) {}

  OtherDataSurvey take() && {
    walk(false);
    return std::move(survey_);
  }

 private:
  void begin(const Frame& /*frame*/) override { first_holder_.push_back(survey_.holders.size()); }

  void finish(const Frame& frame) override {
    std::vector<OtherData>& holders = survey_.holders;
    const std::size_t first = first_holder_.back();
    first_holder_.pop_back();
    if (frame.is_top) survey_.nbytes += frame.sizes.other_nbytes;
    if (!frame.is_selected || frame.sizes.other_nbytes < large_) return;
    if (frame.entry.is_state_dict_metadata()) return holders.resize(first);
    if (frame.id != 0 && frame.sizes.tensors == 0 && holders.size() - first > kMostHoldersWithin)
      holders.resize(first);
    std::uint64_t rest = frame.sizes.other_nbytes;
    for (const OtherData& within : std::span(holders).subspan(first)) rest -= within.nbytes;
    if (rest >= large_) holders.push_back({path(), rest});
  }

  std::uint64_t large_;
  std::vector<std::size_t> first_holder_;
  OtherDataSurvey survey_;
};

}  // namespace

OtherDataSurvey survey_other_data(const Document& document, std::span<const std::string> selectors) {
  const std::uint64_t large = std::clamp(document.file_size / 100, kNeverLarge, kAlwaysLarge);
  const std::uint64_t side_size = side_data_size(document);
  const std::optional<Document> extended = side_size >= large ? with_side_data(document) : std::nullopt;
  std::deque<std::string> owned_text;
  OtherDataSurvey survey = HolderFinder(extended ? *extended : document, selectors, owned_text, large).take();
  if (!extended && selectors.empty()) survey.nbytes += side_size;
  std::ranges::stable_sort(survey.holders, std::greater<>(), &OtherData::nbytes);
  return survey;
}

}  // namespace ferry::detail
