// Implements `ferry run`, which checks its options and then becomes the environment's Python.
#include <charconv>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "base/text.h"
#include "command.h"
#include "interpreter.h"
#include "os/os.h"
#include "rewrite.h"
#include "tensorferry/device.h"

namespace ferry::cli {
namespace {

using detail::escaped;
using detail::text;

constexpr int kMostGpus = 64;

int gpu_count(const std::string& given) {
  int count = 0;
  const char* const end = given.data() + given.size();
  if (std::from_chars(given.data(), end, count).ptr != end || count < 1 || count > kMostGpus)
    fail_usage("run", text("--gpus {} is not a number from 1 to {}.", escaped(given), kMostGpus));
  return count;
}

DeviceMap::Pairs redirections(Arguments arguments) {
  std::erase(arguments.options, std::pair<std::string_view, std::string>("--map", "auto"));
  DeviceMap::Pairs pairs;
  for (const auto& [from, to] :
       assignments(arguments, "--map", "cuda:3=cuda:0", "is neither auto nor FROM=TO"))
    pairs.emplace_back(Device(from), Device(to));
  const DeviceMap map(pairs);
  for (const auto& [from, to] : pairs) {
    if (!from.is_accelerator()) {
      fail_usage("run", text("--map cannot redirect {}, where PyTorch puts tensors unasked.", from.str()),
                 "Redirect an accelerator, as in --map cuda:3=cuda:0.");
    }
    // A running program also names the devices that its tensors are on, as in `y.to(x.device)`.
    if (map(to) != to) {
      fail_usage("run",
                 text("--map sends {} to {}, and {} to {}.", from.str(), to.str(), to.str(), map(to).str()),
                 "A device that is a target cannot be redirected too. To reorder real GPUs, list them in\n"
                 "CUDA_VISIBLE_DEVICES.");
    }
  }
  return pairs;
}

/// Returns the fields of the Python package's `_run.settings.Settings`.
nlohmann::json run_settings(const Arguments& arguments) {
  const bool is_strict = arguments.has("--gpus") || arguments.has("--memory");
  const std::vector<std::string> rules = arguments.values("--map");
  nlohmann::json settings{{"is_strict", is_strict},
                          {"auto", rules.empty() ? !is_strict : std::ranges::count(rules, "auto") > 0},
                          {"pairs", nlohmann::json::array()},
                          {"patches_io", arguments.has("--patch-io")}};
  if (is_strict) settings["gpus"] = gpu_count(arguments.value("--gpus").value_or("1"));
  if (const auto memory = arguments.value("--memory")) settings["memory"] = detail::parse_size(*memory);
  for (const auto& [from, to] : redirections(arguments))
    settings["pairs"].push_back(nlohmann::json::array({from.str(), to.str()}));
  return settings;
}

Exit run_program(const Arguments& arguments) {
  // -P keeps the working folder from standing in for the package. The program itself is started without it.
  std::vector<std::string> words{environment_python(), "-P", "-m", "tensorferry._run",
                                 run_settings(arguments).dump()};
  words.emplace_back(arguments.has("--module") ? "-m" : "--");
  words.insert(words.end(), arguments.operands.begin(), arguments.operands.end());
  const std::error_code error = detail::os::replace_process(words, {{"TENSORFERRY_RUN", "{}"}});
  detail::fail(ErrorKind::unsupported, text("cannot start {}: {}.", escaped(words[0]), error.message()),
               "Set FERRY_PYTHON to a Python that has tensorferry and PyTorch installed.");
}

}  // namespace

Command run_command() {
  return {
      .name = "run",
      .summary = "Run an unchanged CUDA program on this host, and name its device bugs.",
      .usage = "[OPTIONS] (SCRIPT | -m MODULE) [ARG...]",
      .details =
          "Starts the program as `python` would. With no options, every device that it\n"
          "names is mapped to one that this host has, and one GPU is simulated if there\n"
          "is none. With --gpus or --memory, the program sees exactly those simulated\n"
          "GPUs and fails where it would on them. Child processes inherit all of this.",
      .required = {"SCRIPT or -m MODULE"},
      .max_operands = kAnyNumber,
      .options = {{"--gpus", "N", "Simulate N GPUs, and leave the real ones alone."},
                  {"--memory", "SIZE", "Give each simulated GPU this much, such as 16GiB."},
                  {"--map", "FROM=TO", "Use TO wherever FROM is named, or say auto.", true},
                  {"--patch-io", "", "Make torch.save atomic, and torch.load verify."},
                  {"--module", "", "Take the next word for a module, as python -m does.", false, "-m"}},
      .examples = {{"Just run it here, whatever devices it and its files name", "ferry run app.py"},
                   {"Rehearse a job for two GPUs",
                    "ferry run --gpus 2 -m torch.distributed.run --nproc-per-node 2 train.py"},
                   {"Use this host's GPU in place of the fourth", "ferry run --map cuda:3=cuda:0 app.py"}},
      .run = run_program,
      .passes_on_words = true,
  };
}

}  // namespace ferry::cli
