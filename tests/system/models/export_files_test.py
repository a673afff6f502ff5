"""An export has the dtype that was asked for and all of its model's files, and they agree with the
job."""

import json

import lockstep
import pytest
import tokenizers
import torch
import transformers
from both_clients import files_of
from harness import TINY_LLAMA, tiny_job
from model_folders import GPT2, folder_job, save_model
from safetensors.torch import load_file, save_file

pytestmark = pytest.mark.usefixtures("shared_cluster")

DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "fp64": torch.float64,
}


def save_tokenizer(cli, **settings):
    vocabulary = {"<s>": 0, "</s>": 1, "<end>": 2, "<pad>": 3, "a": 4}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    inner.add_special_tokens(list(vocabulary)[:4])
    tokenizer = transformers.TokenizersBackend(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", **settings
    )
    tokenizer.save_pretrained(cli.folder / "model")


def test_a_bf16_folder_trained_in_bf16(cli):
    save_model(cli, dtype=torch.bfloat16)
    job = folder_job(precision="bf16", steps=2, mesh={"tensor": 2})
    done = cli.json("run", cli.write(job), "--out", "narrow", "--dtype", "bf16")
    cli("export", done["id"], "wide")
    cli("export", done["id"], "sliced", "--dtype", "fp16", "--format", "sliced")
    trained = load_file(cli.folder / "wide/model.safetensors")
    for name, flag in {"wide": "fp32", "narrow": "bf16", "sliced": "fp16"}.items():
        config = json.loads((cli.folder / name / "config.json").read_text())
        assert "torch." + config["dtype"] == "torch." + config["torch_dtype"] == str(DTYPES[flag])
        stored = {}
        for file in (cli.folder / name).glob("*.safetensors"):
            stored |= load_file(file)
        want = {key: value.to(DTYPES[flag]) for key, value in trained.items()}
        torch.testing.assert_close(stored, want, rtol=0, atol=0)
        loaded = transformers.AutoModelForCausalLM.from_pretrained(cli.folder / name)
        torch.testing.assert_close(dict(loaded.state_dict()), want, rtol=0, atol=0)
    sharded = ("export", done["id"], "x", "--dtype", "bf16", "--format", "sharded")
    assert "keeps the exact state" in cli(*sharded, code=2).stderr
    assert "requires --out" in cli("run", "job.yaml", "--dtype", "bf16", code=2).stderr


class WithBuffers(torch.nn.Module):
    def __init__(self, **buffers):
        super().__init__()
        self.linear = torch.nn.Linear(3, 1)
        for name, values in buffers.items():
            self.register_buffer(name, values)

    def forward(self, x):
        return self.linear(x).square().mean()


def train_with_buffers(cli, precision, **buffers):
    data = {"x": torch.randn(7, 3)}
    lockstep.export(WithBuffers(**buffers), data, cli.folder / "model.pt2")
    save_file(data, cli.folder / "rows.safetensors")
    job = tiny_job(model={"exported": "model.pt2"}, data={"tensors": "rows.safetensors"}, steps=1)
    return cli.run(job | {"precision": precision})


@pytest.mark.parametrize("precision", ["fp32", "fp64"])
def test_rounding_is_pytorchs(cli, precision):
    # Every 16-bit float, the points halfway between them, and the nearest values on both sides.
    bits = torch.arange(-(2**15), 2**15).short()
    points = torch.cat([bits.view(torch.float16).double(), bits.view(torch.bfloat16).double()])
    points = torch.cat([points, (points[1:] + points[:-1]) / 2]).to(DTYPES[precision])
    values = torch.cat([points, points.nextafter(points * 2), points.nextafter(points * 0)])
    values = values[(values.abs() < 65520) | ~values.isfinite()]
    count = torch.tensor([2**40 + 1])
    done = train_with_buffers(cli, precision, values=values, count=count, flags=count > 0)
    trained = load_file(cli.folder / "out/model.safetensors")
    torch.testing.assert_close(trained["values"], values, rtol=0, atol=0, equal_nan=True)
    for flag, dtype in DTYPES.items():
        cli("export", done["id"], flag, "--dtype", flag)
        got = load_file(cli.folder / flag / "model.safetensors")
        want = {k: v.to(dtype) if v.is_floating_point() else v for k, v in trained.items()}
        torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(got["values"][values == 0].signbit(), values[values == 0].signbit())


def test_an_overflow_is_refused_and_leaves_the_earlier_export(cli):
    done = train_with_buffers(
        cli, "fp32", big=torch.tensor([1.0, -65520.0]), huge=torch.tensor([3.4e38])
    )
    before = files_of(cli.folder / "out")
    error = cli("export", done["id"], "out", "--dtype", "fp16", code=2).stderr
    assert error.splitlines()[1:] == ["  big holds -65520", "  huge holds 3.4e+38"]
    error = cli("export", done["id"], "out", "--dtype", "bf16", code=2).stderr
    assert error.splitlines()[1:] == ["  huge holds 3.4e+38"]
    assert files_of(cli.folder / "out") == before


def test_every_side_file_arrives_and_none_outlives_its_model(cli):
    save_model(cli)
    save_tokenizer(cli, chat_template={"default": "{{ 1 }}", "tool_use": "{{ 2 }}"})
    names = ["vocab.json", "merges.txt", "tokenizer.model", "qwen.tiktoken", "vocab.txt", "LICENSE"]
    names += ["special_tokens_map.json", "preprocessor_config.json", "tokenizer.model.v3"]
    for name in [*names, "README.md", "optimizer.pt"]:
        (cli.folder / "model" / name).write_text(" {}")
    cli.run(folder_job(steps=1))
    source, exported = files_of(cli.folder / "model"), files_of(cli.folder / "out")
    assert set(source) - set(exported) == {"README.md", "optimizer.pt"}
    copied = {name for name in source if exported.get(name) == source[name]}
    assert set(exported) - copied == {"config.json", "model.safetensors", "metrics.csv"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(cli.folder / "out")
    assert tokenizer.chat_template == {"default": "{{ 1 }}", "tool_use": "{{ 2 }}"}

    (cli.folder / "out/notes.txt").write_text("mine")
    for warns in (True, False):
        result = cli("run", cli.write(tiny_job(steps=1)), "--out", "out")
        assert ("held files of an earlier model" in result.stderr) == warns
        kept = {"config.json", "model.safetensors", "metrics.csv", "notes.txt", "LICENSE"}
        assert set(files_of(cli.folder / "out")) == kept | {n + ".stale" for n in copied - kept}


def test_an_export_replaces_all_weights_of_an_earlier_one(cli):
    two, one = (cli.run(tiny_job(steps=1, mesh={"shard": ranks})) for ranks in (2, 1))
    for options in (["--format", "sharded"], ["--max-shard-size", "20KB"]):
        kind = "sharded" if "sharded" in options else "sliced"
        cli("export", two["id"], kind, "--format", kind)
        cli("export", one["id"], kind, *options)
        cli("export", one["id"], "fresh-" + kind, *options)
        assert files_of(cli.folder / kind) == files_of(cli.folder / f"fresh-{kind}")
    (cli.folder / "out/adapter_config.json").write_text("{}")
    assert "(adapter_config.json)" in cli("export", one["id"], "out", code=2).stderr
    refusal = cli("run", "job.yaml", "--out", "out", code=2).stderr
    assert refusal.startswith("lockstep: --out: out holds weights in another form")


def test_a_run_says_at_once_that_it_will_replace_its_own_input(cli):
    save_model(cli)
    printed = cli("run", cli.write(folder_job(steps=1)), "--out", "./model/").stderr
    assert printed.startswith("warning: --out will replace the initial weights in model;")


def test_an_archives_export_keeps_the_users_config_but_not_an_earlier_exports(cli):
    cli.run(tiny_job(steps=1))
    done = train_with_buffers(cli, "fp32")
    assert not (cli.folder / "out/config.json").exists()
    transformers.ViTConfig().save_pretrained(cli.folder / "out")
    cli("export", done["id"], "out")
    assert transformers.AutoConfig.from_pretrained(cli.folder / "out").model_type == "vit"


@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", TINY_LLAMA | {"max_position_embeddings": 16}), ("gpt2", GPT2 | {"n_ctx": 16})],
)
def test_what_a_job_overrides_changes_in_every_file(cli, family, settings):
    save_model(cli, family, settings | {"bos_token_id": 0, "eos_token_id": 1})
    save_tokenizer(cli, model_max_length=16)
    generation = transformers.GenerationConfig(
        bos_token_id=0, eos_token_id=[1, 3], max_length=16, use_cache=True, num_beams=2
    )
    generation.save_pretrained(cli.folder / "model")
    (cli.folder / "model/special_tokens_map.json").write_text(
        json.dumps({"bos_token": "<s>", "eos_token": {"content": "</s>"}})
    )
    ids = {"bos_token_id": None, "eos_token_id": 2, "pad_token_id": 3}
    changes = ids | {"max_position_embeddings": 64, "use_cache": False}
    cli.run(folder_job(model={"hugging_face": "model", "init": "random", "config": changes}))

    model = transformers.AutoModelForCausalLM.from_pretrained(cli.folder / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(cli.folder / "out")
    for holder in (model.config, model.generation_config, tokenizer):
        assert {key: getattr(holder, key) for key in ids} == ids
    assert model.config.max_position_embeddings == tokenizer.model_max_length == 64
    generation = model.generation_config
    assert (generation.max_length, generation.use_cache, generation.num_beams) == (64, False, 2)
    config = json.loads((cli.folder / "out/config.json").read_text())
    assert config.get("n_positions", 64) == config.get("n_ctx", 64) == 64
