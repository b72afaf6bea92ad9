// Converts the reports of a Checkpoint to and from the dataclasses of tensorferry/_reports.py.
#pragma once

#include "records.h"

namespace ferry::python {

/// Returns a fix's edits as the keyword arguments of Python's `Checkpoint.edit`.
[[nodiscard]] nb::dict edit_arguments(const DeviceReport::Fix& fix);

/// Returns the path that was written as a str, or None for a stream.
[[nodiscard]] nb::object saved_path(const SaveReport& report);

template <>
struct Record<EditReport::Move> {
  using T = EditReport::Move;
  static constexpr auto kClass = python_class("tensorferry._reports.MovedTensors");
  static constexpr std::tuple kFields{Field{"source", &T::from}, Field{"target", &T::to},
                                      Field{"tensors", &T::tensors}, Field{"nbytes", &T::nbytes}};
};

template <>
struct Record<EditReport::DeviceValue> {
  using T = EditReport::DeviceValue;
  static constexpr auto kClass = python_class("tensorferry._reports.MovedValue");
  static constexpr std::tuple kFields{Field{"path", &T::path}, Field{"source", &T::from},
                                      Field{"target", &T::to}};
};

template <>
struct Record<EditReport::Value> {
  using T = EditReport::Value;
  static constexpr auto kClass = python_class("tensorferry._reports.ChangedValue");
  static constexpr std::tuple kFields{Field{"path", &T::path}, Field{"before", &T::before},
                                      Field{"after", &T::after}};
};

template <>
struct Record<EditReport::Cast> {
  using T = EditReport::Cast;
  static constexpr auto kClass = python_class("tensorferry._reports.CastTensors");
  static constexpr std::tuple kFields{Field{"dtype", &T::dtype}, Field{"tensors", &T::tensors}};
};

template <>
struct Record<EditReport> {
  using T = EditReport;
  static constexpr auto kClass = python_class("tensorferry._reports.EditReport");
  static constexpr std::tuple kFields{Field{"removed", &T::removed},
                                      Field{"removed_tensors", &T::removed_tensors},
                                      Field{"removed_nbytes", &T::removed_nbytes},
                                      Field{"moves", &T::moves},
                                      Field{"device_values", &T::device_values},
                                      Field{"cast_tensors", &T::cast_tensors},
                                      Field{"renamed_keys", &T::renamed_keys},
                                      Field{"compacted_storages", &T::compacted_storages},
                                      Field{"compacted_nbytes", &T::compacted_nbytes},
                                      Field{"warnings", &T::warnings},
                                      Field{"values", &T::values},
                                      Field{"device_strings", &T::device_strings},
                                      Field{"casts", &T::casts},
                                      Field{"untied_tensors", &T::untied_tensors},
                                      Field{"root", &T::root},
                                      Field{"state_dict", &T::state_dict}};
};

template <>
struct Record<SaveReport> {
  using T = SaveReport;
  static constexpr auto kClass = python_class("tensorferry._reports.SaveReport");
  static constexpr std::tuple kFields{
      Field{"nbytes", &T::nbytes}, Field{"warnings", &T::warnings},
      Field{"format", &T::format}, Field{"path", saved_path},
      Field{"shards", &T::shards}, Field{"reflinked_nbytes", &T::reflinked_nbytes}};
};

template <>
struct Record<VerifyReport::Damage> {
  using T = VerifyReport::Damage;
  static constexpr auto kClass = python_class("tensorferry._reports.Damage");
  static constexpr std::tuple kFields{Field{"paths", &T::paths}, Field{"cause", &T::cause}};
};

template <>
struct Record<VerifyReport> {
  using T = VerifyReport;
  static constexpr auto kClass = python_class("tensorferry._reports.VerifyReport");
  static constexpr std::tuple kFields{Field{"has_checksums", &T::has_checksums},
                                      Field{"nbytes", &T::nbytes},
                                      Field{"damage", &T::damage},
                                      Field{"checked_nbytes", &T::checked_nbytes},
                                      Field{"unexamined", &T::unexamined},
                                      Field{"partial", &T::partial}};
};

template <>
struct Record<DeviceReport::Section> {
  using T = DeviceReport::Section;
  static constexpr auto kClass = python_class("tensorferry._reports.Section");
  static constexpr std::tuple kFields{Field{"path", &T::path}, Field{"tensors", &T::tensors},
                                      Field{"nbytes", &T::nbytes}};
};

template <>
struct Record<DeviceReport::Usage> {
  using T = DeviceReport::Usage;
  static constexpr auto kClass = python_class("tensorferry._reports.Usage");
  static constexpr std::tuple kFields{Field{"device", &T::device}, Field{"tensors", &T::tensors},
                                      Field{"nbytes", &T::nbytes}, Field{"sections", &T::sections}};
};

template <>
struct Record<DeviceReport::Stray> {
  using T = DeviceReport::Stray;
  static constexpr auto kClass = python_class("tensorferry._reports.Stray");
  static constexpr std::tuple kFields{Field{"path", &T::path}, Field{"device", &T::device},
                                      Field{"belongs_on", &T::belongs_on}};
};

template <>
struct Record<DeviceReport::Mention> {
  using T = DeviceReport::Mention;
  static constexpr auto kClass = python_class("tensorferry._reports.Mention");
  static constexpr std::tuple kFields{Field{"path", &T::path}, Field{"device", &T::device}};
};

template <>
struct Record<DeviceReport::SmallView> {
  using T = DeviceReport::SmallView;
  static constexpr auto kClass = python_class("tensorferry._reports.SmallView");
  static constexpr std::tuple kFields{Field{"path", &T::path}, Field{"nbytes", &T::nbytes},
                                      Field{"storage_nbytes", &T::storage_nbytes}};
};

template <>
struct Record<DeviceReport::Fix> {
  using T = DeviceReport::Fix;
  static constexpr auto kClass = python_class("tensorferry._reports.Fix");
  static constexpr std::tuple kFields{Field{"purpose", &T::purpose}, Field{"edits", edit_arguments},
                                      Field{"command", &T::command}};
};

template <>
struct Record<DeviceReport> {
  using T = DeviceReport;
  static constexpr auto kClass = python_class("tensorferry._reports.DeviceReport");
  static constexpr std::tuple kFields{Field{"name", &T::name},
                                      Field{"format", &T::format},
                                      Field{"tensors", &T::tensors},
                                      Field{"nbytes", &T::nbytes},
                                      Field{"devices", &T::devices},
                                      Field{"strays", &T::strays},
                                      Field{"device_values", &T::device_values},
                                      Field{"device_strings", &T::device_strings},
                                      Field{"small_views", &T::small_views},
                                      Field{"fixes", &T::fixes},
                                      Field{"obstacle", &T::obstacle},
                                      Field{"unexamined", &T::unexamined},
                                      Field{"partial", &T::partial},
                                      Field{"other_nbytes", &T::other_nbytes},
                                      Field{"other_data", &T::other_data}};
};

template <>
struct Record<ValueDifference> {
  using T = ValueDifference;
  static constexpr auto kClass = python_class("tensorferry._reports.ValueDifference");
  static constexpr std::tuple kFields{Field{"elements", &T::elements}, Field{"differing", &T::differing},
                                      Field{"nans_a", &T::nans_a},     Field{"nans_b", &T::nans_b},
                                      Field{"by_bits", &T::by_bits},   Field{"max_abs", &T::max_abs},
                                      Field{"max_rel", &T::max_rel}};
};

template <>
struct Record<Change> {
  using T = Change;
  static constexpr auto kClass = python_class("tensorferry._reports.Change");
  static constexpr std::tuple kFields{Field{"path", &T::path}, Field{"kind", &T::kind}, Field{"a", &T::a},
                                      Field{"b", &T::b}, Field{"numbers", &T::numbers}};
};

template <>
struct Record<Diff> {
  using T = Diff;
  static constexpr auto kClass = python_class("tensorferry._reports.Diff");
  static constexpr std::tuple kFields{Field{"changes", &T::changes},
                                      Field{"compared_tensors", &T::compared_tensors},
                                      Field{"max_abs", &T::max_abs}, Field{"unexamined", &T::unexamined}};
};

}  // namespace ferry::python
