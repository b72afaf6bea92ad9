// The steps that reading TorchScript and reading an exported program share.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "formats/torch/archive_reader.h"
#include "graph/program.h"

namespace ferry::detail {

/// The records of one zip file, which is a program or lies in one.
class RecordSet {
 public:
  /// Every record starts as Content::other, except those that describe the archive itself.
  RecordSet(const ZipReader& zip, std::string_view folder, Document& document);

  [[nodiscard]] ArchiveReader& archive() { return archive_; }
  [[nodiscard]] std::span<ProgramRecord> all() { return records_; }

  /// Returns null if there is no such record.
  [[nodiscard]] ProgramRecord* find(std::string_view name);
  /// Returns the bytes of a record, after checking them against their checksum and `limit`.
  [[nodiscard]] std::string read(const ProgramRecord& record, std::uint64_t limit) const;

  /// Reads a pickle whose storages lie in the folder `data`, gives its record patches, and returns its root.
  /// The strings of `device_texts` count as devices wherever a tuple holds them.
  NodeId read_objects(ProgramRecord& record, std::string_view data,
                      const ScriptClass::Names& device_texts = {});

  /// Returns the records. Those that hold no storage become attachments too, so that they are verified.
  [[nodiscard]] std::vector<ProgramRecord> finish(std::string_view prefix = {});

 private:
  [[nodiscard]] const ZipEntry& entry_of(const ProgramRecord& record) const;

  const ZipReader& zip_;
  Document& document_;
  ArchiveReader archive_;
  std::vector<ProgramRecord> records_;
  std::vector<const ZipEntry*> entries_;
  std::map<std::string_view, std::size_t> by_name_;
};

/// Makes a document a program, and collects the `<code>` section.
class ProgramBuilder {
 public:
  ProgramBuilder(const ZipReader& zip, std::string_view folder, Format format, Document& document);

  [[nodiscard]] RecordSet& records() { return records_; }

  /// Returns the text of code or of a graph. All such records together are held to one limit.
  [[nodiscard]] std::string read_code(const ProgramRecord& record);

  /// Counts findings that are held until all the code has been read, and throws if there are too many.
  void count_places(std::size_t count);

  /// Lists `node` in the `<code>` section, at a `place` whose steps are divided by slashes.
  void add_to_code(std::string_view place, NodeId node);
  /// Lists a `torch.device` value there, and returns it.
  NodeId add_code_device(std::string_view place, const Device& device);
  /// Notes a part that needs one type of device, unless an earlier place has the same part.
  void require_device(std::string_view place, const Device& type, const std::string& what);

  void finish();

 private:
  struct Child {
    NodeId dict = kNoNode;
    std::size_t uses = 0;
  };

  void append_child(NodeId dict, std::string_view key, NodeId node);

  Document& document_;
  RecordSet records_;
  NodeId code_;
  std::map<std::pair<NodeId, std::string>, Child> children_;
  std::uint64_t code_bytes_ = 0;
  std::size_t places_ = 0;
};

/// Returns the path of a place in the `<code>` section.
[[nodiscard]] std::string code_path(std::string_view place);

/// Returns the place of a line of a TorchScript record, such as "__torch__/net.py:12".
[[nodiscard]] std::string script_place(std::string_view record, std::size_t line);

}  // namespace ferry::detail
