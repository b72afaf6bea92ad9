// `.exclude`, and files that Python saved under `exclude_frozen`.
#pragma once

#include "support.h"

namespace ferry::test {

inline std::vector<std::string> strings(const Value& list) {
  std::vector<std::string> items;
  for (const std::string& index : list.keys()) items.push_back(list[index].string());
  return items;
}

struct Odd : torch::nn::Module {
  Odd(const std::vector<std::string>& keys, float value) {
    for (const std::string& key : keys) register_buffer(key, torch::full({1}, value));
  }
};

TEST(Exclude, SelectsTheKeysThatPythonSelects) {
  const Value judged = load(made("odd_keys.pt"));
  const std::vector<std::string> keys = strings(judged["keys"]);
  Odd ones(keys, 1);
  save(ones, made("odd_all.pt"));
  for (const std::string& index : judged["kept"].keys()) {
    const std::string selector = judged["kept"][index]["0"].string();
    const std::vector<std::string> kept = strings(judged["kept"][index]["1"]);
    SCOPED_TRACE(selector);
    save(ones, made("odd_some.pt"), {.exclude = {selector}});
    std::vector<std::string> saved;
    const Value state = load(made("odd_some.pt"), {.root = "state_dict"});
    for (const auto& item : state.ivalue().toGenericDict()) saved.push_back(item.key().toStringRef());
    EXPECT_EQ(saved, kept);
    for (const char* name : {"odd_some.pt", "odd_all.pt"}) {
      Odd zeros(keys, 0);
      load_into(zeros, made(name), {.exclude = {selector}});
      std::vector<std::string> loaded;
      for (const auto& item : zeros.named_buffers()) {
        if (item.value().item<float>() == 1) loaded.push_back(item.key());
      }
      EXPECT_EQ(loaded, kept) << name;
    }
  }
}

TEST(Exclude, SuggestsPathsThatWorkAsSelectors) {
  Odd odd({"a/b"}, 1);
  save(odd, made("odd_one.pt"));
  EXPECT_THAT(failure(ErrorKind::no_match, [&] { load_into(odd, made("odd_one.pt"), {.exclude = {"a/b"}}); }),
              HasSubstr("\"a/b\""));
  EXPECT_THAT(load_into(odd, made("odd_one.pt"), {.exclude = {"\"a/b\""}}).missing_keys, testing::IsEmpty());
}

/// Gives `net` the weights that judge.py froze, and leaves the others random.
inline void pretrain(Net& net) { load_into(*net.first, made("net.pt"), {.root = "0"}); }

template <typename Module>
void expect_loads_beside_frozen_weights(const std::string& name, const LoadOptions& options) {
  SCOPED_TRACE(name);
  Value expected = load(made("net.pt"));
  expected["3.bias"].tensor().fill_(7);
  Module net;
  pretrain(net);
  net.to(sim_device(1));
  const KeyReport report = load_into(net, made(name), options);
  EXPECT_THAT(report.missing_keys, testing::IsEmpty());
  EXPECT_THAT(report.unexpected_keys, testing::IsEmpty());
  EXPECT_EQ(distance(state_dict(net), expected), 0);
  EXPECT_EQ(net.first->weight.device(), net.last->weight.device());
}

TEST(Frozen, WeightsAreNeitherMissingNorUnexpected) {
  for (const char* name : {"frozen.pt", "frozen_cast.pt", "frozen.safetensors"}) {
    expect_loads_beside_frozen_weights<Net>(name, {});
    expect_loads_beside_frozen_weights<WithHooks<Net>>(name, {.map = "sim:2"});
  }
  expect_loads_beside_frozen_weights<Net>("frozen_child.pt", {.map = "sim:2", .root = "child"});
  Parent<Net> parent;
  pretrain(*parent.child);
  load_into(parent, made("frozen_child.pt"));
  EXPECT_EQ(parent.child->last->bias[0].item<float>(), 7);
}

TEST(Frozen, OtherWeightsAreRefusedAndNothingChanges) {
  Net net;
  pretrain(net);
  net.first->bias.detach()[2].add_(1e-3);
  const at::Tensor before = net.last->bias.clone();
  EXPECT_THAT(failure(ErrorKind::mismatch, [&] { load_into(net, made("frozen.pt")); }),
              HasSubstr("frozen.pt was saved beside other frozen weights than this module has: 0.bias.\n"));
  EXPECT_TRUE(net.last->bias.equal(before));
  load_into(net, made("frozen.pt"), {.exclude = {"0.bias"}});
  EXPECT_EQ(net.last->bias[0].item<float>(), 7);

  pretrain(net);
  net.first->to(at::kDouble);
  EXPECT_THAT(failure(ErrorKind::mismatch, [&] { load_into(net, made("frozen.pt")); }),
              HasSubstr("0.weight, 0.bias"));
  EXPECT_THAT(load_into(net, made("frozen.pt"), {.strict = false}).missing_keys,
              ElementsAre("0.weight", "0.bias"));
}

TEST(Frozen, AFingerprintOfAParameterThatIsGoneIsUnexpected) {
  Net net;
  net.first = net.replace_module("0", torch::nn::Linear(torch::nn::LinearOptions(4, 8).bias(false)));
  load_into(*net.first, made("net.pt"), {.root = "0", .strict = false});
  EXPECT_THAT(failure(ErrorKind::mismatch, [&] { load_into(net, made("frozen.pt")); }),
              AllOf(HasSubstr("fingerprints of 0.bias"), HasSubstr(".strict = false")));
  EXPECT_THAT(load_into(net, made("frozen.pt"), {.strict = false}).unexpected_keys, ElementsAre("0.bias"));
}

TEST(Frozen, WeightsOnMetaAreNotPassedUnchecked) {
  Value weights = load(made("weights.pt"));
  weights.set("scalar", weights["scalar"].tensor().to(at::kMeta));
  Buffers module(weights);
  EXPECT_THAT(failure(ErrorKind::unsupported, [&] { load_into(module, made("weights_frozen.pt")); }),
              HasSubstr("scalar is on meta"));
}

TEST(Frozen, FingerprintsAgreeWithHashlib) {
  Buffers module(load(made("weights.pt")));
  module["conjugate"].set_data(load(made("weights.pt"))["conjugate"].tensor());
  EXPECT_THAT(load_into(module, made("weights_frozen.pt")).missing_keys, testing::IsEmpty());
  module["bytes1048579"][-1].bitwise_xor_(1);
  EXPECT_THAT(failure(ErrorKind::mismatch, [&] { load_into(module, made("weights_frozen.pt")); }),
              HasSubstr("has: bytes1048579.\n"));
}

}  // namespace ferry::test
