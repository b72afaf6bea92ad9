// The command line, the environment, the console and child processes on Windows.
#include <windows.h>
// This header needs the one above.
#include <shellapi.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <thread>

#include "os/win32.h"

namespace ferry::detail::os {
namespace {

std::atomic<bool> is_stop_requested = false;

/// Ends the process at once, with no destructors, as a signal does elsewhere.
[[noreturn]] void end_with(DWORD status) noexcept {
  ::TerminateProcess(::GetCurrentProcess(), status);
  std::abort();
}

BOOL WINAPI record_stop_request(DWORD event) {
  if (is_stop_requested.exchange(true)) return FALSE;
  // After any event but these two, Windows ends the process as soon as this returns.
  if (event != CTRL_C_EVENT && event != CTRL_BREAK_EVENT) ::Sleep(INFINITE);
  return TRUE;
}

/// Records stop requests while it lives. Its destructor then lets a recorded one end the process.
struct DeferredStop {
  DeferredStop() { ::SetConsoleCtrlHandler(record_stop_request, TRUE); }
  DeferredStop(const DeferredStop&) = delete;
  DeferredStop& operator=(const DeferredStop&) = delete;
  ~DeferredStop() {
    ::SetConsoleCtrlHandler(record_stop_request, FALSE);
    if (is_stop_requested) end_with(STATUS_CONTROL_C_EXIT);
  }
};

HANDLE handle_of(Stream stream) noexcept {
  return ::GetStdHandle(stream == Stream::output ? STD_OUTPUT_HANDLE : STD_ERROR_HANDLE);
}

/// A console takes UTF-16 whatever its code page is. Returns 0 or the error.
DWORD write_console(HANDLE console, std::string_view content) noexcept {
  std::array<wchar_t, 4096> wide{};
  while (!content.empty()) {
    std::size_t size = std::min(content.size(), wide.size());
    // A piece must not end inside a character, which has at most three continuation bytes.
    for (int back = 0; back < 3 && size < content.size() && (content[size] & 0xC0) == 0x80; ++back) --size;
    const int count = ::MultiByteToWideChar(CP_UTF8, 0, content.data(), static_cast<int>(size), wide.data(),
                                            static_cast<int>(wide.size()));
    DWORD written = 0;
    if (::WriteConsoleW(console, wide.data(), static_cast<DWORD>(count), &written, nullptr) == 0)
      return ::GetLastError();
    content.remove_prefix(size);
  }
  return 0;
}

std::wstring to_utf16(const std::string& utf8) { return std::filesystem::path(utf8).native(); }

/// Quotes a word as the C runtime reads it back: backslashes are doubled only before a quote.
std::wstring quoted_argument(const std::wstring& word) {
  std::wstring quoted = L"\"";
  std::size_t backslashes = 0;
  for (const wchar_t c : word) {
    if (c == L'"') quoted.append(backslashes + 1, L'\\');
    backslashes = c == L'\\' ? backslashes + 1 : 0;
    quoted += c;
  }
  return quoted.append(backslashes, L'\\') + L'"';
}

}  // namespace

std::size_t usable_cores() { return std::max(1U, std::thread::hardware_concurrency()); }

std::string_view environment(const char* variable) noexcept {
  std::array<wchar_t, 64> name{};
  std::array<wchar_t, 1024> wide{};
  thread_local std::array<char, 3 * wide.size()> value{};
  ::MultiByteToWideChar(CP_UTF8, 0, variable, -1, name.data(), static_cast<int>(name.size() - 1));
  const DWORD count = ::GetEnvironmentVariableW(name.data(), wide.data(), static_cast<DWORD>(wide.size()));
  if (count == 0 || count >= wide.size()) return {};
  const int size = ::WideCharToMultiByte(CP_UTF8, 0, wide.data(), static_cast<int>(count), value.data(),
                                         static_cast<int>(value.size()), nullptr, nullptr);
  return {value.data(), static_cast<std::size_t>(size)};
}

// The words that main() gets have lost every character that the code page lacks.
std::vector<std::string> command_words(std::span<char* const> /*given*/) {
  int count = 0;
  wchar_t** const wide = ::CommandLineToArgvW(::GetCommandLineW(), &count);
  std::vector<std::string> words;
  for (int i = 1; i < count; ++i) {
    std::string& word = words.emplace_back(3 * std::wcslen(wide[i]) + 1, '\0');
    ::WideCharToMultiByte(CP_UTF8, 0, wide[i], -1, word.data(), static_cast<int>(word.size()), nullptr,
                          nullptr);
    word.resize(word.find('\0'));
  }
  ::LocalFree(static_cast<void*>(wide));
  return words;
}

int print(Stream stream, std::string_view content) noexcept {
  DWORD mode = 0;
  const DWORD code = ::GetConsoleMode(handle_of(stream), &mode) != 0
                         ? write_console(handle_of(stream), content)
                         : write_all(handle_of(stream), std::nullopt, std::as_bytes(std::span(content)));
  if (code == 0) return 0;
  if (errno_for(code) == EPIPE && stream == Stream::output) end_with(141);  // Shells report SIGPIPE so.
  return errno_for(code);
}

// A console has to be asked to take escape sequences. One that cannot is treated like a file.
bool is_terminal(Stream stream) noexcept {
  DWORD mode = 0;
  return ::GetConsoleMode(handle_of(stream), &mode) != 0 &&
         ::SetConsoleMode(handle_of(stream), mode | ENABLE_VIRTUAL_TERMINAL_PROCESSING) != 0;
}

std::size_t terminal_columns(Stream stream) {
  CONSOLE_SCREEN_BUFFER_INFO screen{};
  if (::GetConsoleScreenBufferInfo(handle_of(stream), &screen) == 0) return 0;
  return static_cast<std::size_t>(screen.srWindow.Right) + 1 - static_cast<std::size_t>(screen.srWindow.Left);
}

void survive_file_size_limit() {}

std::filesystem::path own_program() {
  std::wstring path(32768, L'\0');
  path.resize(::GetModuleFileNameW(nullptr, path.data(), static_cast<DWORD>(path.size())));
  return path;
}

// Windows cannot replace a process. So this one waits for a child, leaves Ctrl-C to it, and ends with its
// status. Both are in a job, which ends the child if this process is killed.
std::error_code replace_process(const std::vector<std::string>& words,
                                const std::vector<std::pair<std::string, std::string>>& variables) {
  for (const auto& [name, value] : variables)
    ::SetEnvironmentVariableW(to_utf16(name).c_str(), to_utf16(value).c_str());
  std::wstring line;
  for (const std::string& word : words) line += (line.empty() ? L"" : L" ") + quoted_argument(to_utf16(word));

  const File job = owning(::CreateJobObjectW(nullptr, nullptr));
  JOBOBJECT_EXTENDED_LIMIT_INFORMATION limits{};
  limits.BasicLimitInformation.LimitFlags =
      JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE | JOB_OBJECT_LIMIT_SILENT_BREAKAWAY_OK;
  ::SetInformationJobObject(handle_of(job), JobObjectExtendedLimitInformation, &limits, sizeof limits);

  STARTUPINFOW startup{};
  startup.cb = sizeof startup;
  startup.dwFlags = STARTF_USESTDHANDLES;
  startup.hStdInput = ::GetStdHandle(STD_INPUT_HANDLE);
  startup.hStdOutput = handle_of(Stream::output);
  startup.hStdError = handle_of(Stream::error);
  PROCESS_INFORMATION child{};
  if (::CreateProcessW(nullptr, line.data(), nullptr, nullptr, TRUE, 0, nullptr, nullptr, &startup, &child) ==
      0)
    return {errno_for(::GetLastError()), std::generic_category()};
  ::AssignProcessToJobObject(handle_of(job), child.hProcess);
  ::SetConsoleCtrlHandler([](DWORD /*event*/) -> BOOL { return TRUE; }, TRUE);
  DWORD status = 1;
  ::WaitForSingleObject(child.hProcess, INFINITE);
  ::GetExitCodeProcess(child.hProcess, &status);
  end_with(status);
}

void defer_stop_signals(const std::function<void(bool (*stop_requested)())>& work) {
  const DeferredStop deferred;
  work([] { return is_stop_requested.load(); });
}

}  // namespace ferry::detail::os
