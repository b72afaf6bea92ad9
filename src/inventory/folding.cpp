#include "inventory/folding.h"

#include <algorithm>
#include <charconv>
#include <set>
#include <unordered_map>

#include "base/text.h"

namespace ferry::detail {
namespace {

constexpr std::size_t kLongestLayerNumber = 9;
constexpr std::size_t kMostListedNumbers = 6;

/// The numbers lie between the texts, so there is one text more.
struct NumberedPath {
  std::vector<std::string_view> texts;
  std::vector<std::uint32_t> numbers;
};

NumberedPath split_at_numbers(std::string_view path) {
  NumberedPath split;
  std::size_t text_start = 0;
  for (std::size_t start = 0; start <= path.size();) {
    const std::size_t end = std::min(path.find_first_of("./", start), path.size());
    const std::string_view level = path.substr(start, end - start);
    const std::string_view digits = level.substr(level.rfind('_') + 1);
    std::uint32_t number = 0;
    if (!digits.empty() && digits.size() <= kLongestLayerNumber && (digits == "0" || digits.front() != '0') &&
        std::from_chars(digits.data(), digits.data() + digits.size(), number).ptr ==
            digits.data() + digits.size()) {
      split.texts.push_back(path.substr(text_start, end - digits.size() - text_start));
      split.numbers.push_back(number);
      text_start = end;
    }
    start = end + 1;
  }
  split.texts.push_back(path.substr(text_start));
  return split;
}

std::string spell_numbers(const std::set<std::uint32_t>& set, bool is_exact) {
  const std::vector<std::uint32_t> numbers(set.begin(), set.end());
  if (numbers.size() == 1) return std::to_string(numbers.front());
  if (!is_exact) return "*";
  const std::uint32_t step = numbers[1] - numbers[0];
  const bool is_regular =
      std::ranges::adjacent_find(numbers, [step](auto a, auto b) { return b - a != step; }) == numbers.end();
  if (is_regular && step == 1) return text("{{{}..{}}}", numbers.front(), numbers.back());
  if (is_regular && numbers.size() > 3) return text("{{{}..{}..{}}}", numbers.front(), numbers.back(), step);
  if (numbers.size() > kMostListedNumbers) return "*";
  std::string list;
  for (const std::uint32_t number : numbers) list += text("{}{}", list.empty() ? '{' : ',', number);
  return list + '}';
}

std::string joined_path(std::span<const FoldInput> inputs, std::span<const std::size_t> members) {
  const NumberedPath first = split_at_numbers(inputs[members.front()].path);
  std::vector<std::set<std::uint32_t>> numbers(first.numbers.size());
  for (const std::size_t member : members) {
    const NumberedPath split = split_at_numbers(inputs[member].path);
    for (std::size_t i = 0; i < numbers.size(); ++i) numbers[i].insert(split.numbers[i]);
  }
  std::size_t combinations = 1;
  for (const auto& set : numbers) combinations = std::min(combinations * set.size(), members.size() + 1);
  std::string path(first.texts.front());
  for (std::size_t i = 0; i < numbers.size(); ++i)
    path.append(spell_numbers(numbers[i], combinations == members.size())).append(first.texts[i + 1]);
  return path;
}

}  // namespace

std::vector<Fold> fold_paths(std::span<const FoldInput> inputs) {
  std::vector<Fold> folds;
  std::unordered_map<std::string, std::size_t> by_pattern;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    // A printed path has no control characters, so these separators are unambiguous.
    std::string pattern;
    for (const std::string_view part : split_at_numbers(inputs[i].path).texts)
      pattern.append(part).append("\t");
    const auto [found, is_new] =
        by_pattern.try_emplace(pattern.append("\n").append(inputs[i].traits), folds.size());
    if (is_new) folds.emplace_back();
    folds[found->second].members.push_back(i);
  }
  for (Fold& fold : folds) fold.path = joined_path(inputs, fold.members);
  return folds;
}

std::vector<Fold> unfolded_paths(std::span<const FoldInput> inputs) {
  std::vector<Fold> folds;
  folds.reserve(inputs.size());
  for (std::size_t i = 0; i < inputs.size(); ++i) folds.push_back({std::string(inputs[i].path), {i}});
  return folds;
}

}  // namespace ferry::detail
