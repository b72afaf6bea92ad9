// Values, formats, device maps, and loading into modules.
#pragma once

#include <torch/csrc/jit/serialization/import.h>

#include <iomanip>
#include <sstream>

#include "support.h"

namespace ferry::test {

TEST(Values, AreBrowsedByPath) {
  const Value checkpoint = load(lightning(), {.map = "cpu"});
  EXPECT_EQ(checkpoint["state_dict/encoder.0.weight"].tensor().size(1), 64);
  EXPECT_EQ(checkpoint["global_step"].integer(), 20);
  EXPECT_EQ(checkpoint["optimizer_states/0/state/7/step"].integer(), 20);
  EXPECT_EQ(checkpoint["optimizer_states"]["0/param_groups/0/betas/1"].real(), 0.999);
  EXPECT_FALSE(checkpoint["optimizer_states/0/param_groups/0/amsgrad"].boolean());
  EXPECT_EQ(checkpoint["pytorch-lightning_version"].string(), "2.6.6");
  EXPECT_THAT(checkpoint["hyper_parameters"].keys(), ElementsAre("latent_size", "device"));
  EXPECT_FALSE(checkpoint.contains("epoch/deeper"));
  EXPECT_THAT(failure(ErrorKind::no_match, [&] { std::ignore = checkpoint["state_dict/best_imag"]; }),
              HasSubstr("state_dict/best_image"));
  EXPECT_THAT(failure(ErrorKind::mismatch, [&] { std::ignore = checkpoint["epoch"].tensor(); }),
              HasSubstr("expected a tensor"));
  EXPECT_THAT(failure(ErrorKind::argument, [&] { std::ignore = checkpoint["state_dict/*"]; }),
              HasSubstr("wildcard"));
}

TEST(Values, AreEditedInPlace) {
  Value value = Value::dict({{"inner", Value::dict({{"a/b", 1}})}, {"list", Value::list({1, 2})}});
  const Value inner = value["inner"];
  EXPECT_EQ(inner[inner.keys().at(0)].integer(), 1);
  value.set("inner/new", "text");
  value.erase("inner/\"a/b\"");
  value.erase("absent");
  value.set("list/1", 2.5);
  value.erase("list/0");
  EXPECT_THAT(inner.keys(), ElementsAre("new"));
  EXPECT_EQ(inner["new"].string(), "text");
  EXPECT_EQ(value["list/1"].real(), 2.5);
  EXPECT_TRUE(value["list/0"].ivalue().isNone());
  EXPECT_THAT(failure(ErrorKind::no_match, [&] { value.set("absent/key", 1); }), HasSubstr("absent"));
}

TEST(Load, BuildsEachKindOfTensor) {
  const Value kinds = load(made("kinds.pt"));
  const at::Tensor grid = torch::arange(6.0F).reshape({2, 3});
  for (const char* key : {"grid", "parameter", "bfloat16", "coo", "csr", "csc", "bsr"})
    EXPECT_TRUE(kinds[key].tensor().to_dense().to(at::kFloat).equal(grid)) << key;
  for (const char* key : {"per_tensor", "per_channel"})
    EXPECT_TRUE(kinds[key].tensor().dequantize().equal(grid)) << key;
  EXPECT_EQ(kinds["csc"].tensor().layout(), at::kSparseCsc);
  EXPECT_TRUE(kinds["column"].tensor().is_alias_of(kinds["grid"].tensor()));
  EXPECT_TRUE(kinds["column"].tensor().equal(grid.select(1, 1)));
  EXPECT_TRUE(kinds["parameter"].tensor().requires_grad());
  EXPECT_EQ(at::imag(kinds["conjugate"].tensor()).item<float>(), -2);
  EXPECT_EQ(kinds["empty"].tensor().size(1), 3);
  EXPECT_EQ(where(kinds["meta"]), "meta");
  EXPECT_FALSE(kinds["nested"].keys().empty());
}

TEST(Load, ReadsEveryFixture) {
  for (const auto& file : std::filesystem::directory_iterator(fixture(""))) {
    if (file.path().extension() == ".md") continue;
    EXPECT_FALSE(load(file.path(), {.map = "cpu"}).keys().empty()) << file.path();
  }
  const Value views = load(fixture("handmade_legacy_storage_views_cuda2.pt"), {.map = "sim:1"});
  EXPECT_TRUE(views["view"].tensor().is_alias_of(views["whole"].tensor()));
  EXPECT_TRUE(load(fixture("t110_quantized.pt"))["q"].tensor().is_quantized());
}

TEST(Load, TakesEachFormOfMap) {
  const Value expected = load(lightning(), {.map = torch::kCPU, .root = "state_dict"});
  const auto devices = [&](LoadOptions options) {
    options.root = "state_dict";
    const Value state = load(lightning(), options);
    EXPECT_EQ(distance(state, expected), 0);
    return where(state["best_image"]) + ' ' + where(state["worst_image"]);
  };
  const auto gpus_only = [](const Device& saved) {
    return saved.is_cpu() ? std::nullopt : std::optional(sim_device(2));
  };
  EXPECT_EQ(devices({.map = "sim:1"}), "sim:1 sim:1");
  EXPECT_EQ(devices({.map = sim_device(2)}), "sim:2 sim:2");
  EXPECT_EQ(devices({.map = {{"cuda:3", "sim:1"}}}), "sim:1 cpu");
  EXPECT_EQ(devices({.map = {{"cuda", "cpu"}, {"cpu", "sim:0"}}}), "cpu sim:0");
  EXPECT_EQ(devices({.map = gpus_only}), "sim:2 cpu");
  EXPECT_EQ(devices({.map = [](const Device& /*saved*/) { return sim_device(0); }}), "sim:0 sim:0");
  EXPECT_EQ(devices({.map = "auto"}), "sim:3 cpu");
  EXPECT_EQ(devices({.map = "cpu", .place = {{"state_dict/best_*", "sim:2"}}}), "sim:2 cpu");
}

TEST(Load, KeepsAndDrops) {
  const Value state =
      load(lightning(),
           {.map = "cpu", .keep = {"state_dict/encoder.*"}, .drop = {"**/*.bias"}, .root = "state_dict"});
  EXPECT_THAT(state.keys(), ElementsAre("encoder.0.weight", "encoder.2.weight"));
}

TEST(Load, ExplainsWhatItCannotDo) {
  EXPECT_THAT(failure(ErrorKind::device, [] { std::ignore = load(lightning()); }),
              AllOf(HasSubstr("model.ckpt"), HasSubstr("cuda:3"), HasSubstr(".map = ")));
  EXPECT_THAT(failure(ErrorKind::device, [] { std::ignore = load(lightning(), {.map = "sim:7"}); }),
              HasSubstr("sim:7"));
  EXPECT_THAT(failure(ErrorKind::argument, [] { std::ignore = load(lightning(), {.map = "cdua"}); }),
              HasSubstr("cuda"));
  EXPECT_THAT(failure(ErrorKind::argument, [] { std::ignore = load(made("net.pt"), {.exclude = {"0.*"}}); }),
              HasSubstr("drop"));
  EXPECT_THAT(failure(ErrorKind::io, [] { std::ignore = load(made("absent.pt")); }), HasSubstr("absent.pt"));
}

/// Returns a TorchScript module over the same tensors. Python can no longer script one.
inline torch::jit::Module scripted(const torch::nn::Module& module) {
  torch::jit::Module root("Net");
  for (const auto& named : module.named_children()) {
    torch::jit::Module child(c10::QualifiedName("Layer" + named.key()), root._ivalue()->compilation_unit());
    for (const auto& item : named.value()->named_parameters())
      child.register_parameter(item.key(), item.value(), false);
    for (const auto& item : named.value()->named_buffers()) child.register_buffer(item.key(), item.value());
    root.register_module(named.key(), child);
  }
  return root;
}

TEST(LoadInto, FillsModulesFromEachSource) {
  const Value expected = load(made("net.pt"));
  Net trained;
  load_into(trained, made("net.pt"));
  scripted(trained).save(made("net_scripted.pt").string());
  const std::vector<std::pair<std::string, std::optional<std::string>>> sources{
      {"net.pt", {}},           {"net_legacy.pt", {}},   {"net.safetensors", {}},
      {"net_whole.pt", {}},     {"net_scripted.pt", {}}, {"net_wrapped.pt", "model/module"},
      {"net_attributes.pt", {}}};
  for (const auto& [name, root] : sources) {
    SCOPED_TRACE(name);
    Net net;
    load_into(net, made(name), {.root = root});
    EXPECT_EQ(distance(state_dict(net), expected), 0);
    WithHooks<Net> hooked;
    load_into(hooked, made(name), {.root = root});
    EXPECT_EQ(distance(state_dict(hooked), expected), 0);
    const Net other;
    torch::jit::Module script = scripted(other);
    load_into(script, made(name), {.root = root});
    EXPECT_EQ(distance(state_dict(other), expected), 0);
  }
}

TEST(LoadInto, AgreesWithTorchScriptsOwnReader) {
  for (const char* name : {"torchscript.pt", "t110_torchscript.pt"}) {
    torch::jit::Module script = torch::jit::load(fixture(name).string());
    const at::Tensor weight = *script.parameters().begin();
    const at::Tensor expected = weight.detach().clone();
    weight.detach().fill_(-7);
    load_into(script, fixture(name), {.map = "sim:1"});
    EXPECT_EQ(weight.device(), sim_device(1));
    EXPECT_TRUE(weight.cpu().equal(expected)) << name;
  }
}

TEST(LoadInto, KeepsDevicesUnlessMapped) {
  Net net;
  to(net, {.device = sim_device(1), .dtype = at::kDouble});
  load_into(net, made("net.pt"));
  EXPECT_EQ(net.first->weight.device(), sim_device(1));
  load_into(net, made("net.pt"), {.map = "sim:2", .place = {{"3.*", "sim:0"}}});
  EXPECT_EQ(net.first->weight.device(), sim_device(2));
  EXPECT_EQ(net.last->weight.device(), sim_device(0));
  EXPECT_EQ(net.last->weight.scalar_type(), at::kDouble);
  EXPECT_EQ(distance(state_dict(net), load(made("net.pt"))), 0);
}

TEST(LoadInto, ListsEveryMisfitAndChangesNothing) {
  Net net;
  save(net, made("before.pt"));
  Value wrong = load(made("net.pt"));
  wrong.erase("0.bias");
  wrong.set("extra", torch::ones({1}));
  save(wrong, made("wrong_keys.pt"));
  wrong.set("3.weight", torch::ones({8}));
  save(wrong, made("wrong.pt"));
  EXPECT_THAT(failure(ErrorKind::mismatch, [&] { load_into(net, made("wrong.pt"), {.map = "sim:0"}); }),
              AllOf(HasSubstr("wrong.pt"), HasSubstr("0.bias"), HasSubstr("extra"), HasSubstr("3.weight")));
  EXPECT_THAT(failure(ErrorKind::mismatch, [&] { load_into(net, made("wrong.pt"), {.strict = false}); }),
              HasSubstr("3.weight"));
  EXPECT_THAT(failure(ErrorKind::mismatch, [&] { load_into(net, made("net_wrapped.pt")); }),
              HasSubstr(".root = \"model/module\""));
  EXPECT_EQ(distance(state_dict(net), load(made("before.pt"))["state_dict"]), 0);
  EXPECT_TRUE(net.first->weight.is_cpu());
  const KeyReport report = load_into(net, made("wrong_keys.pt"), {.strict = false});
  EXPECT_THAT(report.missing_keys, ElementsAre("0.bias"));
  EXPECT_THAT(report.unexpected_keys, ElementsAre("extra"));
}

TEST(LoadInto, OnlyBatchNormsCounterMayBeMissing) {
  Value old = load(made("net.pt"));
  old.erase("2.num_batches_tracked");
  save(old, made("net_old.pt"));
  Net net;
  EXPECT_THAT(load_into(net, made("net_old.pt")).missing_keys, testing::IsEmpty());
  net.norm->register_buffer("my_num_batches_tracked", torch::zeros({}));
  EXPECT_THAT(failure(ErrorKind::mismatch, [&] { load_into(net, made("net_old.pt")); }),
              HasSubstr("2.my_num_batches_tracked"));
}

/// Loads with the root that the error for `root` suggests.
template <typename Module>
void follow_the_suggested_root(const std::string& name, const std::optional<std::string>& root) {
  SCOPED_TRACE(name + " from " + root.value_or("the top"));
  Module net;
  const std::string message =
      failure(ErrorKind::mismatch, [&] { load_into(net, made(name), {.root = root}); });
  const std::string option = "pass .root = ";
  ASSERT_THAT(message, HasSubstr(option));
  std::string suggested;
  std::istringstream(message.substr(message.find(option) + option.size())) >> std::quoted(suggested);
  load_into(net, made(name), {.root = suggested});
  EXPECT_EQ(distance(state_dict(net), load(made("net.pt"))), 0);
}

TEST(LoadInto, SuggestsARootThatWorks) {
  Net trained;
  load_into(trained, made("net.pt"));
  torch::jit::Module script = scripted(trained);
  for (const char* name : {"inner", "outer"}) {
    torch::jit::Module parent(c10::QualifiedName(name), script._ivalue()->compilation_unit());
    parent.register_module(name, script);
    script = parent;
  }
  script.save(made("net_nested_scripted.pt").string());
  const std::vector<std::pair<std::string, std::optional<std::string>>> starts{
      {"net_nested.pt", "model/outer"},
      {"net_nested.pt", "model/\"outer.a/b\""},
      {"net_nested.pt", {}},
      {"net_nested.pt", "model/"},
      {"net_nested_whole.pt", {}},
      {"net_nested_whole.pt", "_modules/outer"},
      {"net_nested_scripted.pt", {}},
      {"net_nested_scripted.pt", "outer"}};
  for (const auto& [name, root] : starts) {
    follow_the_suggested_root<Net>(name, root);
    follow_the_suggested_root<WithHooks<Net>>(name, root);
  }
}

TEST(LoadInto, GivesAPickledModuleTheKeysOfItsStateDict) {
  torch::nn::Module twice;
  for (const char* name : {"0", "1"}) twice.register_module(name, torch::nn::Linear(2, 2));
  load_into(twice, made("shared_whole.pt"), {.root = "whole"});
  EXPECT_EQ(distance(state_dict(twice), load(made("shared_whole.pt"), {.root = "state"})), 0);
}

template <typename Module>
void expect_ties_kept_and_none_made() {
  Tied saved;
  save(saved, made("tied.pt"));
  const Value state = load(made("tied.pt"), {.map = "sim:1", .root = "state_dict"});
  EXPECT_TRUE(state["a"].tensor().is_alias_of(state["b"].tensor()));
  Module tied;
  load_into(tied, made("tied.pt"), {.map = "sim:1"});
  EXPECT_TRUE(tied.c.is_alias_of(tied.a));
  EXPECT_EQ(tied.c.device(), sim_device(1));
  EXPECT_TRUE(tied.b.cpu().equal(saved.a));
  Module apart;
  apart.c.set_data(torch::zeros({3}));
  load_into(apart, made("tied.pt"), {.map = "sim:1"});
  EXPECT_FALSE(apart.c.is_alias_of(apart.a));
}

TEST(LoadInto, KeepsTiesAndMakesNone) {
  expect_ties_kept_and_none_made<Tied>();
  expect_ties_kept_and_none_made<WithHooks<Tied>>();
}

}  // namespace ferry::test
