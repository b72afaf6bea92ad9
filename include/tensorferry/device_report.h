#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "tensorferry/device.h"
#include "tensorferry/edits.h"
#include "tensorferry/inventory.h"

namespace ferry {

/// Reports which tensors are on which device, which ones are out of place, and the edits that would fix them.
/// `ferry devices` prints it. The size of a group of tensors counts each of their storages once.
struct DeviceReport {
  /// Counts the tensors of one device within one top-level container.
  struct Section {
    std::string path;         ///< This is the container's path, or `<root>` for the tensors that are in none.
    std::size_t tensors = 0;  ///< This is the number of tensors.
    std::uint64_t nbytes = 0;  ///< This is the size of their storages.
  };
  /// Counts the tensors of one device.
  struct Usage {
    Device device;                    ///< This is the device.
    std::size_t tensors = 0;          ///< This is the number of tensors on it.
    std::uint64_t nbytes = 0;         ///< This is the size of their storages.
    std::vector<Section> sections{};  ///< These divide the tensors by top-level container, largest first.
  };
  /// Describes a tensor that is on another device than the weights that it belongs with.
  struct Stray {
    std::string path;   ///< This is the tensor's path.
    Device device;      ///< The tensor is on this device.
    Device belongs_on;  ///< The weights are on this device.
  };
  /// Describes a value, other than a tensor, that names a device.
  struct Mention {
    std::string path;  ///< This is the value's path.
    Device device;     ///< The value names this device.
  };
  /// Describes a storage of which the saved tensors use only a small part. PyTorch saves a view with its
  /// whole storage, and Edits::compact removes the rest.
  struct SmallView {
    std::string path;                  ///< This is the path of the first tensor that views it.
    std::uint64_t nbytes = 0;          ///< The tensors need this many bytes in all.
    std::uint64_t storage_nbytes = 0;  ///< This is the size of the whole storage.
  };
  /// Suggests edits after which the report would have no `strays` and no `small_views`.
  struct Fix {
    std::string purpose;  ///< This is a heading, such as "For a host with no GPU".
    Edits edits;          ///< Pass these to Checkpoint::edit().
    /// This shell command makes the same edits, and overwrites no file. It says FILE and OUT in place of the
    /// names if the checkpoint was not opened by its path, or has been edited since.
    std::string command;
  };

  std::string name;                     ///< This is Checkpoint::name().
  std::string format;                   ///< This is Checkpoint::format().
  std::size_t tensors = 0;              ///< This is the number of tensors.
  std::uint64_t nbytes = 0;             ///< This is the size of their storages.
  std::vector<Usage> devices;           ///< There is one entry for each device, and the fullest comes first.
  std::vector<Stray> strays;            ///< These tensors are on another device than their weights.
  std::vector<Mention> device_values;   ///< These are the stored `torch.device` values.
  std::vector<Mention> device_strings;  ///< These are the strings that name a device.
  std::vector<SmallView> small_views;   ///< These storages are mostly unused. The most wasteful comes first.
  std::vector<Fix> fixes;               ///< These are alternative ways to fix the checkpoint. Apply only one.
  std::string obstacle;  ///< If fixes are needed but the checkpoint cannot be rewritten, this says why.
  /// Each names a part of the input that was not searched for devices, and says why.
  std::vector<std::string> unexamined;
  /// These are the paths of the tensors of which the file holds only one rank's shard.
  std::vector<std::string> partial{};
  std::uint64_t other_nbytes = 0;  ///< This is the size of all data outside tensors.
  /// These values hold most of the data outside tensors. The largest comes first.
  std::vector<OtherData> other_data{};
};

/// Returns what `ferry devices` prints, which fits one screen. `colour` adds the escape codes for a terminal.
[[nodiscard]] std::string to_text(const DeviceReport& report, bool colour = false);

/// Returns the document that `ferry devices --json` prints.
[[nodiscard]] std::string to_json(const DeviceReport& report);

}  // namespace ferry
