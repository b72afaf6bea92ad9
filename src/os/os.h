// Everything that the engine, the command and the bindings ask of the operating system.
//
// This header names no system header or type, so a port adds source files here and changes no caller.
// cmake/Os.cmake chooses the files. A function that takes a `name` throws ErrorKind::io when the system
// refuses, and its message calls the file by that name, which the caller has already escaped.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

namespace ferry::detail::os {

/// Returns "linux", "macos", "windows" or "portable", after the implementation that was compiled in.
[[nodiscard]] std::string_view implementation();

// Files.

/// Owns an open file and closes it when destroyed. Only src/os looks inside.
class File {
 public:
  File() = default;
  explicit File(int handle) : handle_(handle) {}
  File(File&& other) noexcept : handle_(std::exchange(other.handle_, -1)), path_(std::move(other.path_)) {}
  File& operator=(File&& other) noexcept {
    std::swap(handle_, other.handle_);
    std::swap(path_, other.path_);
    return *this;
  }
  ~File();

  explicit operator bool() const { return handle_ >= 0; }
  [[nodiscard]] int handle() const { return handle_; }
  /// Returns the path that open_input() was given, or an empty string for any other file.
  [[nodiscard]] const std::string& path() const { return path_; }
  void set_path(std::string path) { path_ = std::move(path); }

 private:
  int handle_ = -1;
  std::string path_;
};

struct InputFile {
  File file;
  std::optional<std::uint64_t> size;  ///< A pipe or other stream has none, and can only be read in order.
};

/// Throws if `path` holds a null byte, which the system would take for its end, and so name another file.
void refuse_null_byte(const std::filesystem::path& path, std::string_view name);

/// Opens a file, a device or a pipe for reading. A folder is refused.
[[nodiscard]] InputFile open_input(const std::filesystem::path& path, std::string_view name);

/// Tells files apart whatever their names, and tells whether one has been written to.
struct FileStamp {
  std::pair<std::uint64_t, std::uint64_t> identity;
  std::int64_t modified = 0;  ///< The time of the last write, in nanoseconds.

  bool operator==(const FileStamp&) const = default;
};

/// Returns the file's stamp as it is now.
[[nodiscard]] FileStamp stamp(const File& file, std::string_view name);

/// Opens a second handle to a file that the caller holds, given its descriptor or, on Windows, its HANDLE.
[[nodiscard]] File duplicate(int descriptor, std::string_view name);

/// Reads at `offset`, or at a stream's position if there is none. Returns the number of bytes, which may be
/// less than `out` holds, and is 0 only at the end. Threads may read one file at offsets concurrently.
[[nodiscard]] std::size_t read(const File& file, std::optional<std::uint64_t> offset,
                               std::span<std::byte> out, std::string_view name);

/// Returns true if the byte at `offset` is known not to be in the page cache.
[[nodiscard]] bool is_uncached(const File& file, std::uint64_t offset);

/// Opens a file again, for reads that bypass the page cache and are aligned to kBlockAlignment. The result is
/// empty if the system has no such reads.
[[nodiscard]] File reopen_direct(const File& file);

/// Creates a file in `folder` that has no name and so vanishes when closed. An error reads "cannot ACTION
/// NAME".
[[nodiscard]] File create_temporary(const std::filesystem::path& folder, std::string_view action,
                                    std::string_view name);

/// Writes all of `bytes` at the file's position. An error reads "cannot ACTION NAME".
void append(const File& file, std::span<const std::byte> bytes, std::string_view action,
            std::string_view name);

/// Takes the folder's advisory lock, and holds it until the result is destroyed or the process ends. While
/// another process has the lock, this calls `waiting` regularly, which may throw to give up. The result is
/// empty if the folder cannot be locked.
[[nodiscard]] File lock_folder(const std::filesystem::path& folder, const std::function<void()>& waiting);

/// Returns true if this process may create files in `folder`. An empty path means the current folder.
[[nodiscard]] bool can_create_in(const std::filesystem::path& folder);

// Output.

/// Direct I/O needs blocks to start at multiples of this, both in the file and in memory.
inline constexpr std::size_t kBlockAlignment = 4096;

/// A file or stream that is being written. Its methods follow the rules of Sink in io/sink.h.
class OutputFile {
 public:
  OutputFile() = default;
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  virtual ~OutputFile() = default;

  [[nodiscard]] virtual bool sequential() const = 0;
  virtual void reserve(std::uint64_t size) = 0;
  virtual void write(std::uint64_t offset, std::span<const std::byte> block) = 0;
  [[nodiscard]] virtual bool clone(const File& from, std::uint64_t from_offset, std::uint64_t offset,
                                   std::uint64_t size) = 0;
  virtual void commit() = 0;
};

struct OutputOptions {
  bool durable = true;        ///< If true, commit() returns only once the file is on disk.
  bool try_unnamed = true;    ///< If false, the file is built under a hidden name even where it needs none.
  std::string hidden_name{};  ///< If this is set, it is that name, so that other processes can find the file.
};

/// Starts a file that atomically replaces `path` at commit(), following symlinks and keeping the old file's
/// permissions. A pipe, a device or a descriptor such as /dev/stdout is written directly instead.
[[nodiscard]] std::unique_ptr<OutputFile> create_output(const std::filesystem::path& path, std::string name,
                                                        const OutputOptions& options);

/// Throws what create_output() and reserve(size) would throw, but creates nothing and opens no stream.
/// `others` is the size of further files that need room beside it.
void check_output(const std::filesystem::path& path, const std::string& name, std::uint64_t size,
                  std::uint64_t others);

// Output that several processes write.

/// Returns a random name for a hidden file. It does not contain the target's name, which may already be as
/// long as a name can be.
[[nodiscard]] std::string hidden_name();

/// Returns the file that create_output() would replace, beside which it puts the hidden file. Throws
/// ErrorKind::unsupported if it would write a stream.
[[nodiscard]] std::filesystem::path replaced_file(const std::filesystem::path& path, const std::string& name);

/// Throws that error.
[[noreturn]] void refuse_shared_stream(std::string_view name);

/// No system has larger pages than this, so a range with this alignment shares no page with another.
inline constexpr std::size_t kSharedAlignment = 65536;

/// One process's handle on a file of which others write other ranges. Threads may write concurrently.
class SharedOutput {
 public:
  SharedOutput() = default;
  SharedOutput(const SharedOutput&) = delete;
  SharedOutput& operator=(const SharedOutput&) = delete;
  virtual ~SharedOutput() = default;

  /// Gives the file its size and, where possible, its disk space. This precedes every process's writes.
  virtual void set_size(std::uint64_t size) = 0;

  /// With `aligned`, the range lies on multiples of kSharedAlignment and the memory on kBlockAlignment.
  virtual void write(std::uint64_t offset, std::span<const std::byte> bytes, bool aligned) = 0;

  /// Returns once other hosts can see this process's writes and, with `durable`, once they are on disk.
  virtual void finish(bool durable) = 0;
};

/// Opens a file that exists. It never creates one.
[[nodiscard]] std::unique_ptr<SharedOutput> open_shared_output(const std::filesystem::path& path,
                                                               std::string name);

// Memory.

/// Owns a range of the address space, which starts on a page boundary, and unmaps it when destroyed.
class MappedMemory {
 public:
  /// Maps `size` zero bytes, which use no memory until they are written. Throws std::bad_alloc.
  explicit MappedMemory(std::size_t size);
  /// Maps the first `size` bytes of `file`. They are writable, and with `shared` the writes reach the file.
  /// If the file later shrinks, touching the lost part kills the process.
  MappedMemory(const File& file, std::size_t size, bool shared, std::string_view name);
  MappedMemory(const MappedMemory&) = delete;
  MappedMemory& operator=(const MappedMemory&) = delete;
  ~MappedMemory();

  [[nodiscard]] std::span<std::byte> bytes() const { return bytes_; }
  /// Gives up the range. The caller has to unmap() it, which may be done in pieces.
  [[nodiscard]] std::span<std::byte> release() { return std::exchange(bytes_, {}); }

 private:
  std::span<std::byte> bytes_;
};

/// Frees a range that was released from MappedMemory, and its addresses. The range starts on a page boundary,
/// and its end is rounded up to one.
void unmap(std::span<std::byte> range) noexcept;

enum class Advice : std::uint8_t {
  huge_pages,   ///< Back the range with huge pages from now on.
  small_pages,  ///< Back the range with ordinary pages from now on.
  populate,     ///< Allocate the pages now, since they are about to be written.
  discard,      ///< Free the pages now. Their content is lost, but the addresses stay usable.
  reclaimable,  ///< Like `discard`, but the system may wait until it is short of memory.
};

/// Tells the system how a range of anonymous MappedMemory will be used. The range starts on a page boundary,
/// and its end is rounded up to one. A system that cannot follow the advice ignores it.
void advise(std::span<std::byte> range, Advice advice) noexcept;

// The process.

/// Returns the number of processors that this thread may run on, which is at least 1.
[[nodiscard]] std::size_t usable_cores();

/// The optional instructions of 64-bit Arm that the kernels use.
struct ArmFeatures {
  bool crc32 = false;
  bool pmull = false;
  bool bfloat16 = false;
};

/// Returns those that this processor has. Only code that is compiled for Arm may call it.
[[nodiscard]] ArmFeatures arm_features();

/// Raises the limit on open files, as far as is permitted, if `count` more files would come close to it.
void allow_open_files(std::size_t count);

/// Returns the value of an environment variable, which is empty if it is not set. It allocates nothing, so
/// the result lasts only until this thread's next call.
[[nodiscard]] std::string_view environment(const char* variable) noexcept;

// The terminal and signals. These belong to a program, so only the command uses them.

/// Returns the words after the program's name, given all that main() got. On Windows they are UTF-8.
[[nodiscard]] std::vector<std::string> command_words(std::span<char* const> given);

enum class Stream : std::uint8_t { output, error };

/// Writes all of `content` to a standard stream, and returns 0 or the errno value. If standard output's
/// reader has gone, the process ends silently, as other programs in a pipeline do.
int print(Stream stream, std::string_view content) noexcept;

[[nodiscard]] bool is_terminal(Stream stream) noexcept;

/// Returns the width of the stream's terminal in characters, or 0 if it is not known.
[[nodiscard]] std::size_t terminal_columns(Stream stream);

/// Returns true if `path` leads to the file or pipe that standard output goes to. A device never counts.
[[nodiscard]] bool is_standard_output(const std::filesystem::path& path);

/// Makes a write beyond the file size limit fail with an error, where by default it kills the process.
void survive_file_size_limit();

/// Returns the path of the running program, or an empty one if the system does not tell.
[[nodiscard]] std::filesystem::path own_program();

/// Runs the program `words[0]`, which may be on the PATH, in place of this one. It gets the other words as
/// its arguments, and `variables` in its environment. This returns only if it cannot be started.
[[nodiscard]] std::error_code replace_process(
    const std::vector<std::string>& words, const std::vector<std::pair<std::string, std::string>>& variables);

/// Runs `work` while requests to stop the process (SIGINT, SIGTERM and SIGHUP) are only recorded. `work` is
/// given a function that tells whether one has come. Once it returns or throws, a recorded signal ends the
/// process. The same signal a second time ends the process at once.
void defer_stop_signals(const std::function<void(bool (*stop_requested)())>& work);

}  // namespace ferry::detail::os
