"""Every part of a model's config and weights is used as Transformers uses it, or is refused."""

import json

import lockstep
import pytest
import torch
import transformers
from harness import TINY_LLAMA, tiny_job
from model_folders import (
    GPT2,
    LLAMA3_ROPE,
    SLIDING,
    assert_trains_alike,
    edit_config,
    folder_job,
    load,
    save_model,
)
from safetensors.torch import load_file, save_file

pytestmark = pytest.mark.usefixtures("shared_cluster")

STILL = {"steps": 1, "optimizer": {"sgd": {"lr": 0}}}
INDEX = "model/model.safetensors.index.json"


def weights_of(cli, folder="model"):
    return load_file(cli.folder / folder / "model.safetensors")


def replace_weights(cli, weights):
    # The tensors may still be views of the old file, so that file must not be overwritten.
    (cli.folder / "model/model.safetensors").unlink()
    save_file(weights, cli.folder / "model/model.safetensors", {"format": "pt"})


def warnings_of(cli, job):
    return cli("plan", cli.write(job)).stderr


def assert_starts_from(cli, job, weights):
    cli.run(job | STILL)
    torch.testing.assert_close(weights_of(cli, "out"), weights, rtol=0, atol=0)


@pytest.mark.parametrize(("family", "settings"), [("llama", TINY_LLAMA), ("gpt2", GPT2)])
def test_a_tied_config_with_another_head_trains_untied(cli, family, settings):
    save_model(cli, family, settings | {"tie_word_embeddings": False})
    edit_config(cli, tie_word_embeddings=True)
    model = load(cli.folder / "model")
    assert model.lm_head.weight is not model.get_input_embeddings().weight
    assert "and lm_head.weight, so they train untied" in warnings_of(cli, folder_job())
    assert_trains_alike(cli, model, folder_job(mesh={"shard": 2}))
    exported = load(cli.folder / "out")
    assert not exported.config.tie_word_embeddings
    torch.testing.assert_close(exported.state_dict(), model.state_dict(), rtol=0, atol=1e-4)


def test_given_weights_untie_only_if_their_values_differ(cli):
    save_model(cli)
    weights = weights_of(cli)
    tied = TINY_LLAMA | {"tie_word_embeddings": True}
    job = tiny_job(model={"llama": tied, "weights": {"from": "model"}})
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].double()
    replace_weights(cli, weights)
    assert_starts_from(cli, job, {k: v for k, v in weights.items() if k != "lm_head.weight"})
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    weights["lm_head.weight"][-1, -1] += 1
    replace_weights(cli, weights)
    assert_starts_from(cli, job, weights)


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: "_orig_mod." + name,
        lambda name: "module._orig_mod." + name.removeprefix("model."),
        lambda name: "module." + name.replace(".mlp", "._checkpoint_wrapped_module._orig_mod.mlp"),
    ],
)
def test_the_names_of_wrapped_models_load(cli, rename):
    save_model(cli)
    weights = weights_of(cli)
    replace_weights(cli, {rename(name): tensor for name, tensor in weights.items()})
    assert_starts_from(cli, folder_job(), weights)
    given = {"llama": TINY_LLAMA, "weights": {"from": "model/model.safetensors"}}
    assert_starts_from(cli, tiny_job(model=given), weights)


class Nested(torch.nn.Module):
    """Has the tensors `a.weight` and `module.a.weight`, and ties `b` to `a`."""

    def __init__(self):
        super().__init__()
        self.a, self.b, inner = (torch.nn.Linear(3, 3, bias=False) for _ in range(3))
        self.b.weight = self.a.weight
        self.module = torch.nn.ModuleDict({"a": inner})

    def forward(self, x):
        return self.b(self.module["a"](self.a(x))).square().mean()


def test_an_exported_model_takes_no_weight_for_another(cli):
    data = {"x": torch.randn(7, 3)}
    lockstep.export(Nested(), data, cli.folder / "model.pt2")
    save_file(data, cli.folder / "rows.safetensors")
    model = {"exported": "model.pt2", "weights": {"from": "given.safetensors"}}
    job = tiny_job(model=model, data={"tensors": "rows.safetensors"})
    want = Nested().state_dict()
    wrapped = {"module." + name: tensor.clone() for name, tensor in want.items()}
    save_file(wrapped, cli.folder / "given.safetensors")
    assert_starts_from(cli, job, dict(want))
    wrapped["module.b.weight"] += 1
    save_file(wrapped, cli.folder / "given.safetensors")
    assert "which are one tensor in the model" in cli.refusal(job)


def test_a_refusal_shows_all_that_does_not_fit(cli):
    save_model(cli)
    weights = weights_of(cli)
    norm = weights.pop("model.norm.weight")
    # Neither of two spellings is the model's own, so neither is taken.
    weights |= {"module.model.norm.weight": norm, "_orig_mod.model.norm.weight": norm + 1}
    weights["lm_head.weight"] = weights["lm_head.weight"].T.contiguous()
    weights["model.embed_tokens.weight"] = weights["model.embed_tokens.weight"].int()
    replace_weights(cli, weights)
    assert cli.refusal(folder_job()).splitlines()[1:] == [
        "  it lacks model.norm.weight",
        "  the model has no use for _orig_mod.model.norm.weight, module.model.norm.weight",
        "  model.embed_tokens.weight has the dtype I32, but the model's is Float",
        "  lm_head.weight has the shape [24, 101], but the model's is [101, 24]",
    ]
    long = cli.refusal(
        folder_job(model={"hugging_face": "model", "config": {"num_hidden_layers": 99}})
    )
    assert " more\n" in long
    assert len(long) < 2000


def test_an_index_must_agree_with_its_files(cli):
    model = save_model(cli, max_shard_size="20KB")
    index = json.loads((cli.folder / INDEX).read_text())
    files = index["weight_map"]
    first, last = min(files.values()), max(files.values())
    (cli.folder / "model" / last).rename(cli.folder / "model/tail.safetensors")
    files |= {name: "tail.safetensors" for name, file in files.items() if file == last}
    (cli.folder / INDEX).write_text(json.dumps(index))
    assert_starts_from(cli, folder_job(), dict(model.state_dict()))

    moved, forgotten = [name for name, file in files.items() if file == first][:2]
    files |= {moved: "tail.safetensors", "extra": "gone.safetensors"}
    del files[forgotten]
    (cli.folder / INDEX).write_text(json.dumps(index))
    error = cli.refusal(folder_job())
    assert "model/gone.safetensors is missing" in error
    assert f"the index puts {moved} in tail.safetensors, which lacks it" in error
    assert f"{first} has {forgotten}, which the index leaves out" in error


def test_one_file_wins_over_an_index_with_a_warning(cli):
    stale = save_model(cli, max_shard_size="20KB").state_dict()
    save_file(
        {name: value + 1 for name, value in stale.items()}, cli.folder / "model/model.safetensors"
    )
    assert "both model.safetensors and model.safetensors.index" in warnings_of(cli, folder_job())
    assert_starts_from(cli, folder_job(), dict(load(cli.folder / "model").state_dict()))


def test_an_adapter_is_not_left_out_in_silence(cli):
    save_model(cli)
    (cli.folder / "model/adapter_config.json").write_text('{"peft_type": "LORA"}')
    assert "model.lora.from" in cli.refusal(folder_job())
    given = {"llama": TINY_LLAMA, "weights": {"from": "model"}}
    assert "model.lora.from" in cli.refusal(tiny_job(model=given))
    (cli.folder / "model/config.json").unlink()
    assert "holds a PEFT adapter and no model" in cli.refusal(folder_job())


def test_a_refusal_lists_every_wrong_setting(cli):
    save_model(cli)
    edit_config(cli, vocab_size=None, rms_norm_eps="1e-5", mlp_bias=None, eos_token_id="</s>")
    edit_config(cli, per_layer_config={"0": {"intermediate_size": 8}}, transformers_weights="a.bin")
    changes = {"atention_dropout": 0.1, "torch_dtype": "bfloat16"}
    error = cli.refusal(folder_job(model={"hugging_face": "model", "config": changes}))
    assert "8 errors" in error
    for words in ("vocab_size is null; it must be a whole number", "mlp_bias is null"):
        assert words in error
    for words in ("did you mean attention_dropout?", "--dtype", "per_layer_config", '"</s>"'):
        assert words in error


# Each field of Transformers' config is made null in turn.
@pytest.mark.parametrize("family", ["gpt2", "llama", "mistral", "qwen2", "qwen3"])
def test_a_null_is_taken_only_where_it_has_a_meaning(cli, family):
    nullable = {"bos_token_id", "eos_token_id", "pad_token_id", "rope_parameters", "n_inner"}
    nullable |= {"num_key_value_heads", "sliding_window", "layer_types", "add_cross_attention"}
    nullable |= {"use_cache", "pretraining_tp"} | ({"head_dim"} if family != "qwen3" else set())
    fields = type(transformers.AutoConfig.for_model(family)).__annotations__
    (cli.folder / "model").mkdir()
    job = folder_job(model={"hugging_face": "model", "init": "random"})
    config = {"model_type": family} | dict.fromkeys(fields)
    (cli.folder / "model/config.json").write_text(json.dumps(config))
    wrong = [key for key in fields if key not in nullable and not key.startswith("summary_")]
    assert f" {len(wrong)} errors" in cli.refusal(job)


@pytest.mark.parametrize(
    ("model", "named"),
    [
        ({"gpt2": GPT2 | {"hidden_size": 48}}, "n_embd and hidden_size are one setting"),
        (
            {"llama": TINY_LLAMA | {"rope_theta": 5, "rope_parameters": LLAMA3_ROPE}},
            "rope_theta and rope_parameters.rope_theta are one setting",
        ),
    ],
)
def test_two_values_for_one_setting_are_refused(cli, model, named):
    assert named in cli.refusal(tiny_job(model=model))


def test_keys_that_nothing_reads_get_a_warning(cli):
    save_model(cli, "qwen2")
    assert warnings_of(cli, folder_job()) == ""
    edit_config(cli, rope_tetha=3.0, mlp_bias=True, architectures=["Qwen2ForTokenClassification"])
    job = folder_job(model={"hugging_face": "model", "config": {"sliding_window": 3}})
    warnings = warnings_of(cli, job)
    assert "has mlp_bias, rope_tetha, which Qwen2ForCausalLM ignores" in warnings
    assert '"Qwen2ForTokenClassification", but the job trains a Qwen2ForCausalLM' in warnings
    assert "sliding_window has no effect without use_sliding_window" in warnings


def test_llama3_scaling_prefers_the_length_at_the_top_level(cli):
    save_model(cli, settings=TINY_LLAMA | {"rope_parameters": LLAMA3_ROPE})
    usual = load(cli.folder / "model").model.rotary_emb.inv_freq
    edit_config(cli, original_max_position_embeddings=8)
    model = load(cli.folder / "model")
    assert not torch.equal(model.model.rotary_emb.inv_freq, usual)
    assert_trains_alike(cli, model, folder_job(steps=1))


def test_fewer_layers_keep_their_kinds_of_attention(cli):
    kinds = ["sliding_attention", "full_attention", "sliding_attention"]
    save_model(cli, "qwen2", TINY_LLAMA | SLIDING | {"num_hidden_layers": 3, "layer_types": kinds})
    model = transformers.AutoModelForCausalLM.from_pretrained(
        cli.folder / "model", num_hidden_layers=2, layer_types=kinds[:2]
    )
    job = folder_job(model={"hugging_face": "model", "config": {"num_hidden_layers": 2}}, steps=1)
    assert_trains_alike(cli, model, job)
    job["model"] |= {"config": {"num_hidden_layers": 4}, "init": "random"}
    assert "it must list 4 layers" in cli.refusal(job)
