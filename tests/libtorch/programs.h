// TorchScript modules. judge.py makes each in two versions with different weights.
#pragma once

#include <tensorferry/checkpoint.h>
#include <torch/csrc/jit/serialization/import.h>

#include "support.h"

namespace ferry::test {

inline std::filesystem::path program(const std::string& name, int version = 0) {
  return made("program_" + name + std::to_string(version) + ".pt");
}

inline at::Tensor run(torch::jit::Module& module, c10::Device device = c10::kCPU) {
  return module.forward({torch::linspace(-1, 1, 8).view({2, 4}).to(device)}).toTensor().cpu();
}

inline at::Tensor output_of(const std::filesystem::path& file) {
  torch::jit::Module module = torch::jit::load(file.string());
  return run(module);
}

TEST(Programs, ARetargetedModelLoadsAndRuns) {
  const std::filesystem::path traced = fixture("traced_cuda3.pt");
  EXPECT_ANY_THROW(output_of(traced));
  Checkpoint checkpoint = Checkpoint::open(traced);
  EXPECT_THAT(checkpoint.devices(), ElementsAre(Device("cuda:3")));
  checkpoint.edit({.map = Device("cpu")});
  checkpoint.save(made("retargeted.pt"));

  const Value sample = load(made("traced_sample.pt"));
  torch::jit::Module model = torch::jit::load(made("retargeted.pt").string());
  EXPECT_TRUE(
      model.forward({sample["input"].tensor()}).toTensor().allclose(sample["output"].tensor(), 0, 1e-5));
}

TEST(Programs, AModelTracedOnTheCpuRunsOnADeviceOnceRetargeted) {
  Checkpoint checkpoint = Checkpoint::open(program("traced"));
  checkpoint.edit({.map = Device("sim:2")});
  checkpoint.save(made("on_sim.pt"));
  torch::jit::Module model = torch::jit::load(made("on_sim.pt").string());
  EXPECT_TRUE(run(model, sim_device(2)).allclose(output_of(program("traced"))));
}

TEST(Programs, LoadIntoLoadsPackedWeightsAndAttributes) {
  for (const char* name : {"scripted", "dynamic", "static", "lstm", "defaulted"}) {
    SCOPED_TRACE(name);
    torch::jit::Module model = torch::jit::load(program(name).string());
    const at::Tensor expected = output_of(program(name, 1));
    for (int warm_up = 0; warm_up < 3; ++warm_up) EXPECT_FALSE(run(model).equal(expected));
    load_into(model, program(name, 1));
    EXPECT_TRUE(run(model).equal(expected));
  }
}

TEST(Programs, LoadIntoRefusesOtherConstantsAndAcceptsEqualOnes) {
  for (const char* name : {"traced", "frozen", "frozen_dynamic"}) {
    SCOPED_TRACE(name);
    torch::jit::Module model = torch::jit::load(program(name).string());
    EXPECT_THAT(failure(ErrorKind::mismatch, [&] { load_into(model, program(name, 1)); }),
                AllOf(HasSubstr("<constants>/"), HasSubstr("unchanged")));
    EXPECT_TRUE(run(model).equal(output_of(program(name))));
    load_into(model, program(name));
    EXPECT_THAT(load_into(model, program(name, 1), {.strict = false}).missing_keys,
                testing::Contains(HasSubstr("<constants>/")));
  }
}

TEST(Programs, LoadIntoNoticesAConstantThatWasTheTwinOfAnother) {
  torch::jit::Module model = torch::jit::load(program("twins").string());
  EXPECT_THAT(failure(ErrorKind::mismatch, [&] { load_into(model, program("twins", 1)); }),
              HasSubstr("<constants> of shape [4]"));
}

TEST(Programs, LoadIntoNoticesConstantsThatChangedPlaces) {
  torch::jit::Module model = torch::jit::load(program("swapped").string());
  load_into(model, program("swapped"));
  EXPECT_THAT(failure(ErrorKind::mismatch, [&] { load_into(model, program("swapped", 1)); }),
              HasSubstr("<constants>/0"));
}

TEST(Programs, LoadIntoRefusesAFileThatLacksThePackedWeights) {
  torch::jit::Module model = torch::jit::load(program("dynamic").string());
  save(Value::dict(), made("nothing.pt"));
  EXPECT_THAT(failure(ErrorKind::mismatch, [&] { load_into(model, made("nothing.pt")); }),
              HasSubstr("_packed_params"));
  torch::jit::Module frozen = torch::jit::load(program("frozen").string());
  EXPECT_THAT(failure(ErrorKind::mismatch, [&] { load_into(frozen, made("nothing.pt")); }),
              HasSubstr("<constants>/0"));
}

TEST(Programs, LoadIntoFillsAnOrdinaryModuleFromAnExportedProgram) {
  Net net;
  load_into(net, made("net.pt2"));
  EXPECT_EQ(distance(state_dict(net), load(made("net.pt"))), 0);
  WithHooks<Net> hooked;
  load_into(hooked, made("net.pt2"));
  EXPECT_EQ(distance(state_dict(hooked), state_dict(net)), 0);
}

TEST(Programs, ToMovesAttributesConstantsAndCode) {
  for (const char* name : {"scripted", "traced", "frozen"}) {
    SCOPED_TRACE(name);
    torch::jit::Module model = torch::jit::load(program(name).string());
    const at::Tensor expected = run(model);
    for (const c10::Device device : {sim_device(1), sim_device(3), c10::Device(c10::kCPU)}) {
      to(model, {.device = device});
      for (int warm_up = 0; warm_up < 3; ++warm_up) EXPECT_TRUE(run(model, device).allclose(expected));
      for (const TensorRow& row : audit(model).tensors) EXPECT_FALSE(row.belongs_on) << row.path;
    }
  }
}

TEST(Programs, ToCuresWhatMapLocationLeavesInTheCode) {
  torch::jit::Module model = torch::jit::load(fixture("traced_cuda3.pt").string(), c10::kCPU);
  EXPECT_ANY_THROW(run(model));
  to(model, {.device = c10::kCPU});
  const Value sample = load(made("traced_sample.pt"));
  EXPECT_TRUE(
      model.forward({sample["input"].tensor()}).toTensor().allclose(sample["output"].tensor(), 0, 1e-5));
}

TEST(Programs, ToLeavesACloneAlone) {
  torch::jit::Module model = torch::jit::load(program("traced").string());
  torch::jit::Module clone = model.clone();
  to(model, {.device = sim_device(1)});
  EXPECT_TRUE(run(clone).equal(output_of(program("traced"))));
}

TEST(Programs, ToRefusesPackedWeights) {
  torch::jit::Module model = torch::jit::load(program("dynamic").string());
  EXPECT_THAT(failure(ErrorKind::unsupported, [&] { to(model, {.device = sim_device(1)}); }),
              HasSubstr("_packed_params"));
  to(model, {.device = c10::kCPU});
  EXPECT_TRUE(run(model).equal(output_of(program("dynamic"))));
}

TEST(Programs, LoadIntoWithAMapMovesTheCodeToo) {
  torch::jit::Module model = torch::jit::load(program("scripted").string());
  load_into(model, program("scripted", 1), {.map = "sim:1"});
  EXPECT_TRUE(run(model, sim_device(1)).allclose(output_of(program("scripted", 1))));
}

TEST(Programs, ExplainNamesWhatTheModulesOwnToLeaves) {
  for (const std::string name : {"traced", "scripted"}) {
    const std::string stray = name == "traced" ? "<constants>/1" : "mean";
    const std::string device = name == "traced" ? "forward names cpu" : "where names cpu";
    torch::jit::Module model = torch::jit::load(program(name).string());
    for (const at::Tensor& weight : model.parameters()) weight.set_data(weight.to(sim_device(1)));
    const Inventory inventory = audit(model);
    const auto row = std::ranges::find(inventory.tensors, stray, &TensorRow::path);
    ASSERT_NE(row, inventory.tensors.end());
    EXPECT_EQ(row->belongs_on, Device("sim:1"));
    EXPECT_THAT([&] { explain(model, [&] { return run(model, sim_device(1)); }); },
                testing::ThrowsMessage<std::exception>(AllOf(HasSubstr(stray + " (float32 [4]) is on cpu"),
                                                             HasSubstr(device), HasSubstr("ferry::to"))));
    to(model, {.device = sim_device(1)});
    EXPECT_TRUE(explain(model, [&] { return run(model, sim_device(1)); }).allclose(output_of(program(name))));
  }
}

}  // namespace ferry::test
