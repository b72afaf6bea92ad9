// A save plans its whole output first, so that whatever can be refused is refused before the target is
// touched. A dry run is the same sequence, with a check of the target in place of the write.
#include "ops/save.h"

#include "base/fail.h"
#include "base/urls.h"
#include "formats/nested/archive_output.h"
#include "ops/cast.h"
#include "ops/output_limits.h"
#include "ops/output_review.h"
#include "ops/save_shards.h"
#include "ops/write_output.h"

namespace ferry::detail {
namespace {

class WriterSink final : public Sink {
 public:
  explicit WriterSink(const WriteFunction& writer) : writer_(writer) {}

  [[nodiscard]] bool sequential() const override { return true; }
  void write(std::uint64_t /*offset*/, std::span<const std::byte> block) override { writer_(block); }
  void commit() override {}

 private:
  const WriteFunction& writer_;
};

/// One whole file cannot stand in for one of the files of a sharded checkpoint.
void refuse_own_part(const Document& document, const std::filesystem::path& path) {
  for (const std::filesystem::path& part : document.parts) {
    if (!same_file(part, path)) continue;
    fail(ErrorKind::unsupported,
         text("{} is a part of the sharded input, which replacing it would break.", escaped(path.string())),
         "Choose another name. To replace all the shards, save to their folder with a largest shard size "
         "(--max-shard-size).");
  }
}

Reflinks reflinks_for(const SaveOptions& options) { return options.reflink ? Reflinks::yes : Reflinks::no; }

/// `open` is given the size of the output and returns its sink, or null in a dry run. A sink that compresses
/// has set `compressed_size` once it is committed.
SaveReport save_one_file(const Document& document, OutputPlan plan, OutputFormat format,
                         const SaveOptions& options,
                         const std::function<std::unique_ptr<Sink>(std::uint64_t size)>& open,
                         const std::uint64_t& compressed_size = 0) {
  std::uint64_t reflinked = 0;
  until_uploaded([&] {
    const std::unique_ptr<Sink> sink = open(plan.layout.size());
    if (!sink) return;
    reflinked = write_output(document, plan, *sink, options.progress, reflinks_for(options));
    sink->commit();
  });
  if (std::optional<std::string> warning = warning_of_limits(document, plan, format, compressed_size))
    plan.warnings.push_back(std::move(*warning));
  return {.nbytes = plan.layout.size(),
          .warnings = std::move(plan.warnings),
          .format = format,
          .reflinked_nbytes = reflinked};
}

SaveReport with_warnings(const Document& document, const SaveOptions& options, SaveReport report,
                         Compression compression = Compression::none) {
  for (std::string& warning : review_output(document, options, report, compression))
    report.warnings.push_back(std::move(warning));
  for (std::string& warning : overflow_warnings(document)) report.warnings.push_back(std::move(warning));
  return report;
}

/// Saving to the folder that was opened replaces the one file that it opened as.
std::filesystem::path file_meant_by(const Document& document, const std::filesystem::path& path) {
  const bool is_own_folder = !document.origin.file.empty() && same_file(path, document.origin.folder);
  return is_own_folder ? path / document.origin.file.lexically_relative(document.origin.folder) : path;
}

bool replaces_input(const Document& document, const std::filesystem::path& path) {
  return same_file(path, document.origin.file);
}

/// An archive stays one in its own place, and under a name that ends as such an archive's does.
bool stays_archive(const Document& document, const std::filesystem::path& path, const SaveOptions& options) {
  if (!document.origin.archive) return false;
  if (!replaces_input(document, path))
    return !options.format && names_its_archive(document, path) && fits_its_archive(document);
  const OutputFormat own = own_format(document);
  if (options.format.value_or(own) == own && fits_its_archive(document)) return true;
  fail(ErrorKind::unsupported,
       text("{} is an archive, and replacing it by a checkpoint would lose its other files and its format.",
            document.name),
       "Write the weights to a file of their own, as with -o weights.pt.");
}

/// A compressed input stays so where its readers expect that: in its own place, under a name that ends in
/// `.gz`, and as joblib or `.nemo`, whose readers tell by the content.
Compression compression_for(const Document& document, const std::filesystem::path& path, OutputFormat format,
                            bool is_archive) {
  const Compression own = document.origin.compression;
  const std::string ending = lowercase(path.extension().string());
  if (document.origin.archive && !is_archive) return Compression::none;
  if ((is_archive || own != Compression::none) && (ending == ".gz" || ending == ".tgz") &&
      !replaces_input(document, path))
    return Compression::gzip;
  const bool tells_by_content = is_archive ? ending == ".nemo" : format == OutputFormat::joblib;
  return tells_by_content || replaces_input(document, path) ? own : Compression::none;
}

}  // namespace

SaveReport save_document(const Document& document, const std::filesystem::path& path,
                         const SaveOptions& options) {
  if (options.max_shard_size) return with_warnings(document, options, save_shards(document, path, options));
  const std::filesystem::path file = file_meant_by(document, path);
  refuse_own_part(document, file);
  const bool is_archive = stays_archive(document, file, options);
  const OutputFormat format =
      is_archive ? own_format(document) : options.format.value_or(default_format(document, file));
  const Compression compression = compression_for(document, file, format, is_archive);
  std::uint64_t compressed_size = 0;
  const auto open = [&](std::uint64_t size) -> std::unique_ptr<Sink> {
    if (options.dry_run) {
      check_writable(file, size);
      return nullptr;
    }
    std::unique_ptr<Sink> sink = create_file(file, options.durable);
    return compression == Compression::none ? std::move(sink)
                                            : compressing_sink(std::move(sink), compression, compressed_size);
  };
  SaveReport report = save_one_file(
      document, is_archive ? plan_archive(document) : plan_output(document, format, reflinks_for(options)),
      format, options, open, compressed_size);
  report.is_archive = is_archive;
  if (compressed_size > 0) report.nbytes = compressed_size;
  report.path = file;
  return with_warnings(document, options, std::move(report), compression);
}

SaveReport save_document(const Document& document, const WriteFunction& writer, const SaveOptions& options) {
  if (!writer)
    fail(ErrorKind::argument, text("the function that would write {} is empty.", document.name),
         "Pass a function.");
  if (options.max_shard_size) {
    fail(ErrorKind::argument, text("the shards of {} cannot be written to one stream.", document.name),
         "Give the path or URL of a folder, or leave max_shard_size out.");
  }
  const auto open = [&](std::uint64_t /*size*/) {
    return options.dry_run ? nullptr : std::make_unique<WriterSink>(writer);
  };
  const OutputFormat format = options.format.value_or(default_format(document, {}));
  return with_warnings(document, options,
                       save_one_file(document, plan_output(document, format), format, options, open));
}

void refuse_own_input(const Document& document, const os::File& output) {
  for (const SourcePtr& input : document.inputs) {
    if (input->file() == nullptr ||
        os::stamp(*input->file(), input->name()).identity != os::stamp(output, input->name()).identity)
      continue;
    fail(ErrorKind::unsupported,
         text("{} is the input, so writing to it as an open file would destroy data that is still needed.",
              input->name()),
         "Save to another file. A single file can also be saved to its own path, which is replaced "
         "atomically.");
  }
}

}  // namespace ferry::detail
