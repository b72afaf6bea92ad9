#include "urls.h"

#include "../../cli/command.h"
#include "base/cancellation.h"
#include "base/fail.h"
#include "callbacks.h"
#include "io/sources/rereading.h"

namespace ferry::python {
namespace {

/// A Python object that any of the engine's threads may use.
class Shared {
 public:
  Shared(nb::handle object, bool for_command) : object_(keep_alive(object)), for_command_(for_command) {}

  /// Returns `use(object)`, which runs with the GIL. For the command, a failure becomes a UrlFailure.
  template <typename Use>
  auto with(const Use& use) const {
    const nb::gil_scoped_acquire acquired;
    if (!acquired) fail(ErrorKind::unsupported, "Python is shutting down.");
    try {
      return use(nb::handle(object_.get()));
    } catch (const nb::python_error& error) {
      if (!for_command_) throw;
      const nb::object describe = nb::module_::import_("tensorferry._io.remote.command").attr("describe");
      throw UrlFailure(std::string(as_view(nb::bytes(describe(error.value())))));
    }
  }

  [[nodiscard]] Shared share(nb::handle other) const { return {other, for_command_}; }

 private:
  std::shared_ptr<PyObject> object_;
  bool for_command_;
};

nb::list to_list(const std::vector<std::string>& names) {
  nb::list list;
  for (const std::string& name : names) list.append(to_str(name));
  return list;
}

std::string to_name(nb::handle name) {
  return std::string(as_view(nb::bytes(name.attr("encode")("utf-8", "surrogateescape"))));
}

std::vector<std::string> to_names(nb::handle list) {
  std::vector<std::string> names;
  for (const nb::handle name : list) names.push_back(to_name(name));
  return names;
}

class PythonReader final : public detail::KeepingReader {
 public:
  PythonReader(Shared reader, SourcePtr source) : reader_(std::move(reader)), source_(std::move(source)) {}

  [[nodiscard]] std::uint64_t size() const override { return source_->size(); }
  [[nodiscard]] bool is_thread_safe() const override { return true; }

  void read(std::uint64_t offset, std::span<std::byte> out) override {
    reader_.with([&](nb::handle /*the source calls it*/) { source_->read(offset, out); });
  }

  void keep(std::uint64_t offset, std::uint64_t size) override {
    reader_.with([&](nb::handle reader) { reader.attr("keep")(offset, size); });
  }

 private:
  Shared reader_;
  SourcePtr source_;
};

class PythonUpload final : public Upload {
 public:
  explicit PythonUpload(Shared upload) : upload_(std::move(upload)) {}

  ~PythonUpload() override {
    try {
      upload_.with([](nb::handle upload) { upload.attr("close")(); });
    } catch (...) {  // NOLINT(bugprone-empty-catch): the failure that ended the upload is the one to report.
    }
  }

  void write(std::span<const std::byte> block) override {
    // The bytes are copied, since a request that is given up goes on using them.
    step([&](nb::handle upload) { return upload.attr("write")(nb::bytes(block.data(), block.size())); });
  }

  void commit() override {
    step([](nb::handle upload) { return upload.attr("commit")(); });
  }

 private:
  void step(const std::function<nb::object(nb::handle)>& take) const {
    if (!upload_.with([&](nb::handle upload) { return nb::cast<bool>(take(upload)); }))
      throw UploadBrokenOff();
  }

  Shared upload_;
};

class PythonUrls final : public UrlSystem {
 public:
  explicit PythonUrls(Shared session) : session_(std::move(session)) {}

  std::string add(const std::string& url) override {
    return session_.with([&](nb::handle session) { return to_name(session.attr("add")(to_str(url))); });
  }

  FileKind kind(const std::string& name) override {
    return session_.with(
        [&](nb::handle session) { return nb::cast<FileKind>(session.attr("kind")(to_str(name))); });
  }

  std::vector<std::string> list(const std::string& folder) override {
    return session_.with(
        [&](nb::handle session) { return to_names(session.attr("entries")(to_str(folder))); });
  }

  std::shared_ptr<Reader> open(const std::string& name) override {
    return session_.with([&](nb::handle session) {
      const nb::object reader = session.attr("open")(to_str(name));
      return std::make_shared<PythonReader>(
          session_.share(reader),
          callback_source(escaped(name), nb::cast<std::uint64_t>(reader.attr("size")), reader));
    });
  }

  std::unique_ptr<Upload> create(const std::string& name, std::uint64_t size) override {
    return session_.with([&](nb::handle session) {
      return std::make_unique<PythonUpload>(session_.share(session.attr("create")(to_str(name), size)));
    });
  }

  void make_folder(const std::string& name) override {
    session_.with([&](nb::handle session) { session.attr("make_folder")(to_str(name)); });
  }

  std::vector<std::string> remove(const std::vector<std::string>& names) noexcept override {
    try {
      return session_.with(
          [&](nb::handle session) { return to_names(session.attr("remove")(to_list(names))); });
    } catch (...) {
      return names;
    }
  }

 private:
  Shared session_;
};

int run_command(const std::vector<nb::bytes>& arguments, nb::handle session) {
  std::vector<std::string_view> words(arguments.size());
  std::ranges::transform(arguments, words.begin(), as_view);
  const UrlScope scope(std::make_shared<PythonUrls>(Shared(session, true)));
  return without_gil([&] { return static_cast<int>(cli::run_ferry(words)); });
}

}  // namespace

std::shared_ptr<UrlSystem> python_urls(nb::handle session) {
  return session.is_none() ? nullptr : std::make_shared<PythonUrls>(Shared(session, false));
}

void bind_urls(nb::module_& module) {
  nb::enum_<FileKind>(module, "FileKind")
      .value("MISSING", FileKind::missing)
      .value("FILE", FileKind::file)
      .value("FOLDER", FileKind::folder);
  module.def(
      "is_url", [](const nb::str& word) { return is_url_text(to_bytes(word)); }, "word"_a);
  module.def(
      "file_url_path",
      [](const nb::bytes& word) -> std::optional<nb::bytes> {
        const std::optional<std::string> path = file_url_path({word.c_str(), word.size()});
        return path ? std::optional(nb::bytes(path->data(), path->size())) : std::nullopt;
      },
      "word"_a);
  module.def("check_cancelled", check_cancelled, Released());
  module.def("run_command", run_command, "words"_a, "urls"_a);
}

}  // namespace ferry::python
