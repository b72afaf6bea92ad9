// Saving, hooks, and runs that change language. judge.py reads some of what is written here.
#pragma once

#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include "support.h"

namespace ferry::test {

namespace optim = torch::optim;

TEST(Save, WritesWhatPythonReads) {
  const at::Tensor grid = torch::arange(6.0F).reshape({2, 3}).to(sim_device(2));
  const Value values = Value::dict({{"grid", grid},
                                    {"column", grid.select(1, 1)},
                                    {"name", "é"},
                                    {"list", Value::list({1, 2.5, true, {}})},
                                    {"pair", std::tuple<std::int64_t, std::string>(1, "b")},
                                    {"sizes", grid.sizes()},
                                    {"secret", 1}});
  save(values, made("cpp_values.pt"), {.drop = {"secret"}, .map = "cpu"});
  EXPECT_EQ(where(load(made("cpp_values.pt"))["grid"]), "cpu");
  Net net;
  load_into(net, made("net.pt"), {.map = "sim:1"});
  save(net, made("cpp.safetensors"));
  save(net, made("on_sim.pt"));
  EXPECT_EQ(where(load(made("on_sim.pt"))["state_dict/0.bias"]), "sim:1");
}

TEST(Save, LeavesTheOldFileWhenItFails) {
  save(Value::dict({{"x", 1}}), made("kept.pt"));
  EXPECT_THAT(failure(ErrorKind::unsupported,
                      [] {
                        save(Value::dict({{"odd", torch::eye(2).to_sparse()}}), made("kept.pt"));
                      }),
              HasSubstr("odd"));
  EXPECT_EQ(load(made("kept.pt"))["x"].integer(), 1);
}

TEST(Save, DropsWhatCannotBeSaved) {
  c10::impl::GenericDict odd_key(c10::AnyType::get(), c10::AnyType::get());
  odd_key.insert(c10::complex<double>(1, 2), 1);
  const std::vector<Value> unsaveable{torch::eye(2).to_sparse(),
                                      at::quantize_per_tensor(torch::eye(2), 1.0, 0, at::kQInt8),
                                      c10::complex<double>(1, 2), odd_key};
  for (const Value& odd : unsaveable) {
    const Value value = Value::dict({{"x", torch::ones({1})}, {"inner", Value::dict({{"odd", odd}})}});
    EXPECT_THAT(failure(ErrorKind::unsupported, [&] { save(value, made("dropped.pt")); }),
                HasSubstr(".drop"));
    save(value, made("dropped.pt"), {.drop = {"inner/odd"}, .map = "cuda:1"});
    const Value saved = load(made("dropped.pt"), {.map = "cpu"});
    EXPECT_EQ(saved["x"].real(), 1);
    EXPECT_THAT(saved["inner"].keys(), testing::IsEmpty());
  }
  const Value twice = Value::dict({{"a", unsaveable[0]}, {"b", unsaveable[0]}});
  EXPECT_THAT(failure(ErrorKind::unsupported, [&] { save(twice, made("dropped.pt"), {.drop = {"a"}}); }),
              testing::StartsWith("b is a"));
}

TEST(Save, ExcludesAndStaysStrictForTheRest) {
  Net saved;
  save(saved, made("partial.pt"), {.exclude = {"3.*"}});
  Net net;
  const at::Tensor untouched = net.last->weight.clone();
  EXPECT_THAT(
      failure(ErrorKind::mismatch, [&] { load_into(net, made("partial.pt"), {.exclude = {"3.bias"}}); }),
      AllOf(HasSubstr("3.weight"), Not(HasSubstr("3.bias"))));
  load_into(net, made("partial.pt"), {.exclude = {"3.*"}});
  EXPECT_TRUE(net.first->weight.equal(saved.first->weight));
  load_into(net, made("net.pt"), {.exclude = {"3"}});
  EXPECT_TRUE(net.last->weight.equal(untouched));
  EXPECT_THAT(failure(ErrorKind::no_match, [&] { save(net, made("partial.pt"), {.exclude = {"typo"}}); }),
              HasSubstr("typo"));
}

struct Hooked : torch::nn::Module, CheckpointHooks {
  void on_save_checkpoint(Value& checkpoint, const std::string& prefix) override {
    checkpoint.erase("state_dict/" + prefix + "cache");
    checkpoint.set(prefix + "seen", seen);
  }
  void on_load_checkpoint(Value& checkpoint, const std::string& prefix) override {
    seen = checkpoint[prefix + "seen"].integer();
    checkpoint.set("state_dict/" + prefix + "cache", torch::full({2}, 9.0));
  }

  at::Tensor cache = register_buffer("cache", torch::zeros({2}));
  std::int64_t seen = 0;
};

TEST(Hooks, OfAChildEditTheCheckpoint) {
  Parent<Hooked> saved;
  saved.child->seen = 7;
  save(saved, made("hooked.pt"));
  EXPECT_TRUE(load(made("hooked.pt"))["state_dict"].keys().empty());
  Parent<Hooked> loaded;
  load_into(loaded, made("hooked.pt"));
  EXPECT_EQ(loaded.child->seen, 7);
  EXPECT_EQ(loaded.child->cache.sum().item<float>(), 18);
}

inline void train(Net& net, optim::Optimizer& optimizer, std::int64_t first, std::int64_t count) {
  const Value data = load(made("data.pt"), {.map = net.first->weight.device()});
  for (std::int64_t step = first; step < first + count; ++step) {
    optimizer.zero_grad();
    at::mse_loss(net.forward(data["x"].tensor()[step]), data["y"].tensor()[step]).backward();
    optimizer.step();
  }
}

inline std::vector<optim::OptimizerParamGroup> groups(const Net& net) {
  const std::vector<at::Tensor> all = net.parameters();
  return {std::vector(all.begin(), all.begin() + 4), std::vector(all.begin() + 4, all.end())};
}

/// Ends the run that Python began, and begins one with `options` for Python to end.
template <typename Optimizer, typename Options>
void change_language(const std::string& name, const Options& options) {
  SCOPED_TRACE(name);
  for (const char* device : {"cpu", "sim:1"}) {
    Net net;
    Optimizer optimizer(groups(net), Options(1.0));
    const Value checkpoint = resume(net, optimizer, made(name + ".begun_in_python"), {.map = device});
    train(net, optimizer, checkpoint["step"].integer(), 20);
    EXPECT_LE(distance(state_dict(net), load(made(name + ".ended_in_python"))), 1e-6) << device;
  }
  Net net;
  Optimizer optimizer(groups(net), options);
  optimizer.param_groups()[1].options().set_lr(options.lr() / 2);
  train(net, optimizer, 0, 5);
  save(net, made(name + ".begun_in_cpp"), {.optimizer = &optimizer, .values = {{"step", 5}}});
  train(net, optimizer, 5, 20);
  save(net, made(name + ".ended_in_cpp"));
}

TEST(Resume, MatchesPythonForTwentySteps) {
  change_language<optim::SGD>("sgd", optim::SGDOptions(0.01).momentum(0.9).nesterov(true));
  change_language<optim::SGD>("sgd_plain", optim::SGDOptions(0.01));
  change_language<optim::Adam>("adam", optim::AdamOptions(0.002).betas({0.7, 0.95}));
  change_language<optim::Adam>("adam_amsgrad", optim::AdamOptions(0.002).amsgrad(true).weight_decay(0.02));
  change_language<optim::AdamW>("adamw", optim::AdamWOptions(0.002).weight_decay(0.2).amsgrad(true));
  change_language<optim::RMSprop>("rmsprop", optim::RMSpropOptions(0.001).alpha(0.95));
  change_language<optim::RMSprop>("rmsprop_centered",
                                  optim::RMSpropOptions(0.0005).centered(true).momentum(0.5));
}

TEST(Resume, RefusesAnotherOptimizerAndChangesNothing) {
  Net net;
  const at::Tensor before = net.first->weight.clone();
  optim::Adam adam(groups(net));
  optim::Adam one_group(net.parameters());
  const auto refusal = [&](optim::Optimizer& optimizer, const char* name) {
    return failure(ErrorKind::mismatch, [&] { resume(net, optimizer, made(name)); });
  };
  EXPECT_THAT(refusal(adam, "sgd.begun_in_python"), HasSubstr("another optimizer"));
  EXPECT_THAT(refusal(adam, "net.pt"), HasSubstr("no optimizer state"));
  EXPECT_THAT(refusal(one_group, "adam.begun_in_python"), HasSubstr("2 parameter groups"));
  EXPECT_TRUE(net.first->weight.equal(before));
  EXPECT_TRUE(adam.state().empty());
}

}  // namespace ferry::test
