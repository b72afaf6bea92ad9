// load_into reads straight into a module's tensors, and still checks everything first.
#pragma once

#include <fstream>

#include "support.h"

namespace ferry::test {

/// Returns how far the process's resident memory rose above its start during `call`.
inline std::int64_t peak_growth(const std::function<void()>& call) {
  const auto peak = [] {
    std::ifstream status("/proc/self/status");
    for (std::string word; status >> word && word != "VmHWM:";) continue;
    std::int64_t kib = 0;
    EXPECT_TRUE(status >> kib);
    return kib * 1024;
  };
  EXPECT_TRUE(std::ofstream("/proc/self/clear_refs") << "5" << std::flush);  // This resets the peak.
  const std::int64_t before = peak();
  call();
  return peak() - before;
}

TEST(Streaming, MakesNoSecondCopy) {
  // No row ends where the staging buffer does.
  const at::Tensor values = torch::rand({31, 1031, 1051});
  const auto size = static_cast<std::int64_t>(values.nbytes());
  const std::filesystem::path file = made("large.pt");
  save(Value::dict({{"w", values}}), file, {.durable = false});
  const auto zeros = [&](const at::TensorOptions& options) { return torch::zeros(values.sizes(), options); };
  const std::map<std::string, std::function<at::Tensor()>> targets{
      {"plain", [&] { return zeros(at::kFloat); }},
      {"cast", [&] { return zeros(at::kBFloat16); }},
      {"strided",
       [&] {
         return torch::zeros({1031, 31, 1051}).transpose(0, 1);
       }},
      {"on a device", [&] { return zeros(sim_device(1)); }}};
  for (const auto& [name, make] : targets) {
    torch::nn::Module module;
    const at::Tensor target = module.register_buffer("w", make());
    EXPECT_LT(peak_growth([&] { load_into(module, file); }), size / 2) << name;
    EXPECT_TRUE(target.cpu().equal(values.to(target.scalar_type()))) << name;
  }

  torch::jit::Module script("Large");
  const at::Tensor target = zeros(at::kFloat);
  script.register_buffer("w", target);
  EXPECT_LT(peak_growth([&] { load_into(script, file); }), size / 2);
  EXPECT_TRUE(target.equal(values));

  // A simulated device uses the host's memory. The tensor that moves there takes half of the file's size.
  torch::nn::Module moving;
  const at::Tensor moved = moving.register_buffer("w", zeros(at::kBFloat16));
  EXPECT_LT(peak_growth([&] { load_into(moving, file, {.map = "sim:2"}); }), size);
  EXPECT_EQ(moved.device(), sim_device(2));
  EXPECT_TRUE(moved.cpu().equal(values.to(at::kBFloat16)));
  std::filesystem::remove(file);
}

TEST(Streaming, AgreesWithCopyForEveryLayout) {
  const at::Tensor grid = torch::rand({2, 3, 4, 5}, at::kComplexFloat);
  const at::Tensor real = at::real(grid).contiguous();
  const std::vector<at::Tensor> values{real,
                                       real.to(at::kHalf),
                                       real.mul(9).to(at::kLong),
                                       at::real(grid),
                                       grid.conj(),
                                       real.slice(0, 0, 1).expand({2, 3, 4, 5}),
                                       real.transpose(0, 3).contiguous().transpose(0, 3)};
  for (const at::Tensor& value : values) {
    save(Value::dict({{"w", value}}), made("layout.pt"), {.durable = false});
    const at::Tensor zeros = torch::zeros_like(grid);
    for (const at::Tensor& target :
         {zeros.clone(), zeros.clone().conj(), zeros.to(at::kComplexDouble), zeros.to(sim_device(1)),
          zeros.contiguous(at::MemoryFormat::ChannelsLast),
          torch::zeros({2, 3, 4, 11}, grid.options()).slice(3, 1, 11, 2)}) {
      torch::nn::Module module;
      module.register_buffer("w", target);
      const std::vector<std::int64_t> strides = target.strides().vec();
      load_into(module, made("layout.pt"));
      EXPECT_TRUE(target.cpu().equal(value.to(target.scalar_type())));
      EXPECT_EQ(target.strides().vec(), strides);
    }
  }
}

TEST(Streaming, AMovedTensorKeepsItsMemoryFormatWithHooksToo) {
  struct Hooked : torch::nn::Module, CheckpointHooks {};
  const at::Tensor value = torch::rand({2, 3, 4, 5});
  save(Value::dict({{"w", value}}), made("format.pt"));
  Hooked hooked;
  torch::nn::Module plain;
  for (torch::nn::Module* module : {&plain, static_cast<torch::nn::Module*>(&hooked)}) {
    const at::Tensor target =
        module->register_buffer("w", value.neg().contiguous(at::MemoryFormat::ChannelsLast));
    load_into(*module, made("format.pt"), {.map = "sim:0"});
    EXPECT_TRUE(target.device().is_privateuseone() && target.is_contiguous(at::MemoryFormat::ChannelsLast));
    EXPECT_TRUE(target.cpu().equal(value));
  }
}

TEST(Streaming, FillsScalarsAndEmptyTensors) {
  save(Value::dict({{"scalar", torch::full({1}, 3.0)}, {"empty", torch::ones({0, 2})}}), made("tiny.pt"));
  for (const char* device : {"cpu", "sim:1"}) {
    Buffers module(Value::dict({{"scalar", torch::zeros({})}, {"empty", torch::zeros({0, 2})}}));
    load_into(module, made("tiny.pt"), {.map = device});
    EXPECT_EQ(module["scalar"].item<float>(), 3);
    EXPECT_EQ(module["scalar"].dim(), 0);
    EXPECT_EQ(module["empty"].device().str(), device);
  }
}

TEST(Streaming, BuildsWhatIsNotDense) {
  const Value kinds = load(made("kinds.pt"));
  const LoadOptions options{.keep = {"grid", "coo", "per_tensor"}};
  const at::Tensor zeros = torch::zeros({2, 3});
  Buffers module(Value::dict({{"grid", zeros},
                              {"coo", zeros.to_sparse()},
                              {"per_tensor", at::quantize_per_tensor(zeros, 1.0, 0, at::kQUInt8)}}));
  load_into(module, made("kinds.pt"), options);
  EXPECT_TRUE(module["grid"].equal(kinds["grid"].tensor()));
  EXPECT_TRUE(module["coo"].to_dense().equal(kinds["grid"].tensor()));
  EXPECT_TRUE(module["per_tensor"].dequantize().equal(kinds["grid"].tensor()));

  Buffers dense(Value::dict({{"grid", zeros}, {"coo", zeros}, {"per_tensor", zeros}}));
  EXPECT_THAT(failure(ErrorKind::mismatch, [&] { load_into(dense, made("kinds.pt"), options); }),
              HasSubstr("another kind of tensor"));
  EXPECT_TRUE(dense["grid"].equal(zeros));
}

TEST(Streaming, TheLastKeyWinsInSharedMemory) {
  const auto full = [](double value) { return torch::full({3}, value); };
  save(Value::dict({{"a", full(1)}, {"b", full(2)}, {"c", full(3)}}), made("untied.pt"));
  Tied tied;
  load_into(tied, made("untied.pt"));
  EXPECT_TRUE(tied.a.equal(full(3)));
  load_into(tied, made("untied.pt"), {.exclude = {"c"}});
  EXPECT_TRUE(tied.c.equal(full(2)));
}

TEST(Streaming, AutogradNoticesTheWrite) {
  Net net;
  const at::Tensor loss = net.first->weight.square().sum();
  load_into(net, made("net.pt"));
  EXPECT_THROW(loss.backward(), c10::Error);
}

TEST(Streaming, ChangesNothingUnlessEverythingCanBeLoaded) {
  const std::string marker(256, 'x');
  const at::Tensor last = torch::full({4 << 20}, 'x', at::kByte);
  save(Value::dict({{"first", torch::ones({2})}, {"last", last}}), made("sound.pt"), {.durable = false});
  std::string bytes(std::filesystem::file_size(made("sound.pt")), '\0');
  std::ifstream(made("sound.pt"), std::ios::binary).read(bytes.data(), std::ssize(bytes));
  bytes.at(bytes.rfind(marker)) = 'y';
  std::ofstream(made("damaged.pt"), std::ios::binary) << bytes;

  Buffers module(Value::dict({{"first", torch::zeros({2})}, {"last", torch::zeros_like(last)}}));
  const auto refusal = [&](ErrorKind kind, const char* name, const LoadOptions& options) {
    return failure(kind, [&] { load_into(module, made(name), options); });
  };
  EXPECT_THAT(refusal(ErrorKind::damaged, "damaged.pt", {}), HasSubstr("last"));
  EXPECT_THAT(refusal(ErrorKind::device, "sound.pt", {.place = {{"last", "sim:7"}}}), HasSubstr("sim:7"));
  EXPECT_THAT(refusal(ErrorKind::mismatch, "sound.pt", {.place = {{"last", "meta"}}}), HasSubstr("meta"));
  sim::enable({.devices = 4, .memory = 1 << 20});
  EXPECT_THROW(load_into(module, made("sound.pt"), {.map = "sim:1"}), c10::OutOfMemoryError);
  sim::enable({.devices = 4});
  EXPECT_TRUE(module["first"].is_cpu());
  EXPECT_FALSE(module["first"].any().item<bool>());
}

TEST(Streaming, RefusesAFreedStorage) {
  Net net;
  net.last->weight.storage().unsafeGetStorageImpl()->reset();
  EXPECT_THAT(failure(ErrorKind::unsupported, [&] { load_into(net, made("net.pt")); }),
              HasSubstr("3.weight has no memory"));
}

}  // namespace ferry::test
