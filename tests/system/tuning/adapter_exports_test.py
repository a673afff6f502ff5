"""A LoRA job's export is PEFT's folder, or the model that PEFT merges, from both clients."""

import copy
import json
import shutil
import warnings

import lockstep
import peft
import pytest
import torch
import transformers
from both_clients import export_from_python, export_twice, files_of
from class_jobs import tensor_shapes, warm
from harness import TINY_LLAMA, flip_bit, sweep
from model_folders import DATA, GPT2, folder_job, load, save_model, tokens
from oracle import own_loss
from safetensors.torch import load_file, save_file
from small_models import load_eager, next_token_loss, save_small, save_tokenizer

pytestmark = pytest.mark.usefixtures("stubs")

LORA = {"rank": 3, "alpha": 5}
ROWS = {"tensors": "rows.safetensors"}


@pytest.fixture(autouse=True)
def coordinator(cli, shared_cluster):
    """The Python client needs one, and a test marked `full` does not get the shared cluster."""
    if "LOCKSTEP_COORDINATOR" not in cli.env:
        cli.start_coordinator()
        cli.start_worker("own", 1)


def lora_job(lora=None, model=None, data=DATA, **changes):
    model = (model or {"hugging_face": "model"}) | {"lora": LORA | (lora or {})}
    held_out = {key: value for key, value in data.items() if key != "shuffle"}
    usual = {"steps": 3, "optimizer": {"adamw": {"lr": 0.03}}, "validation": {"data": held_out}}
    return folder_job(model=model, data=data, **usual | changes)


def train(cli, job):
    """Returns the job's id and its last validation loss."""
    job_id = cli.json("run", cli.write(job))["id"]
    return job_id, cli.json("metrics", job_id)["metrics"][-1]["val_loss"]


def load_adapter(base, folder):
    """Loads the folder with PEFT, and checks that it has just the tensors that PEFT would save."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = peft.PeftModel.from_pretrained(copy.deepcopy(base), folder)
    assert not [one.message for one in caught if "key" in str(one.message)]
    wanted = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    torch.testing.assert_close(
        load_file(folder / "adapter_model.safetensors"), wanted, rtol=0, atol=0, check_dtype=False
    )
    assert all(tensor.any() for name, tensor in wanted.items() if "lora_B" in name)
    return model.eval()


def assert_exports_agree(cli, job, base, data, loss=next_token_loss, load_merged=load):
    """Trains, and compares both kinds of export with PEFT. Returns the id and the warnings."""
    job_id, val_loss = train(cli, job)
    warned = export_twice(cli, job_id, "adapter")
    assert not (cli.folder / "adapter/config.json").exists()
    adapted = load_adapter(base, cli.folder / "adapter")
    with torch.no_grad():
        assert loss(adapted, **data).item() == pytest.approx(val_loss, rel=1e-5)

    assert export_twice(cli, job_id, "merged", merge=True) == []
    merged = load_merged(cli.folder / "merged").eval()
    wanted = adapted.merge_and_unload().state_dict()
    torch.testing.assert_close(merged.state_dict(), wanted, rtol=1e-6, atol=1e-6)
    with torch.no_grad():
        assert loss(merged, **data).item() == pytest.approx(val_loss, rel=1e-5)
    return job_id, warned


def test_a_tied_llama_from_several_bf16_files(cli, monkeypatch):
    settings = TINY_LLAMA | {"tie_word_embeddings": True}
    base = save_model(cli, settings=settings, dtype=torch.bfloat16, max_shard_size="8KB")
    save_tokenizer(cli.folder / "model")

    job_id, warned = assert_exports_agree(cli, lora_job(), base, tokens(cli))

    assert warned == []
    assert tensor_shapes(cli.folder / "merged") == tensor_shapes(cli.folder / "model")
    assert {"tokenizer.json", "tokenizer_config.json"} < files_of(cli.folder / "adapter").keys()
    monkeypatch.chdir(cli.folder)
    assert peft.AutoPeftModelForCausalLM.from_pretrained("adapter").peft_config["default"].r == 3

    export_twice(cli, job_id, "narrow", merge=True, dtype="bf16", max_shard_size=8000)
    narrow = transformers.AutoModelForCausalLM.from_pretrained("narrow")
    wanted = load(cli.folder / "merged").bfloat16().state_dict()
    torch.testing.assert_close(narrow.state_dict(), wanted, rtol=0, atol=0)
    assert len(list(cli.folder.glob("narrow/model-*"))) > 1


def test_gpt2_whose_files_lack_the_prefix(cli):
    base = save_model(cli, "gpt2", GPT2)
    path = cli.folder / "model/model.safetensors"
    save_file({k.removeprefix("transformer."): v for k, v in load_file(path).items()}, path)
    assert_exports_agree(cli, lora_job(), base, tokens(cli))


@pytest.mark.parametrize("model_type", sweep(["mixtral", "gpt_neox", "qwen3_moe"], ["mixtral"]))
def test_a_class_whose_files_have_other_names_and_forms(cli, model_type):
    base = save_small(model_type, cli.folder / "model")
    job = warm(cli, lora_job())
    _, warned = assert_exports_agree(cli, job, base, tokens(cli), load_merged=load_eager)
    assert warned == []
    assert tensor_shapes(cli.folder / "merged") == tensor_shapes(cli.folder / "model")


def test_a_classifier_with_a_fresh_head(cli):
    factory = transformers.AutoModelForSequenceClassification
    save_small("bert", cli.folder / "model", transformers.AutoModel, is_decoder=False)
    tokenizer = save_tokenizer(cli.folder / "model", classifies=True)
    texts, names = ["the cat", "a dog", "owls, bats", "no"] * 2, ["bad", "good", "odd"]
    rows = [json.dumps({"text": text, "label": names[i % 3]}) for i, text in enumerate(texts)]
    (cli.folder / "rows.jsonl").write_text("\n".join(rows))
    model = {"hugging_face": "model", "task": "SEQUENCE_CLASSIFICATION"}
    job = warm(cli, lora_job(model=model, data={"dataset": "rows.jsonl", "sequence_length": 16}))
    base = factory.from_pretrained(cli.folder / "model", id2label=dict(enumerate(names)))
    data = {**tokenizer(texts, padding=True, return_tensors="pt"), "labels": torch.arange(8) % 3}

    _, (warning, _) = assert_exports_agree(
        cli, job, base, data, own_loss, lambda folder: load_eager(folder, factory)
    )

    assert warning.endswith('load the base with {"id2label":{"0":"bad","1":"good","2":"odd"}}')


@pytest.mark.parametrize("is_tied", [False, True])
def test_modules_that_train_in_full_on_a_tensor_mesh(cli, is_tied):
    base = save_model(cli, settings=TINY_LLAMA | {"tie_word_embeddings": is_tied})
    lora = {"targets": ["q_proj", "down_proj"], "also_train": ["embed_tokens", "lm_head", "norm"]}
    job = lora_job(lora, mesh={"tensor": 2, "shard": 2})
    _, (warning,) = assert_exports_agree(cli, job, base, tokens(cli))
    assert "load the adapter with PEFT" in warning


class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.wide = torch.nn.Linear(5, 37)
        self.norm = torch.nn.LayerNorm(37)
        self.narrow = torch.nn.Linear(37, 1)

    def forward(self, x):
        return (self.narrow(self.norm(self.wide(x))) - x[:, :1]).square().mean()


@pytest.mark.parametrize(("precision", "dtype"), [("fp32", torch.float32), ("fp64", torch.float64)])
def test_an_archive(cli, precision, dtype):
    base, data = Regression(), {"x": torch.randn(14, 5)}
    lockstep.export(base, data, cli.folder / "model.pt2")
    save_file(data, cli.folder / "rows.safetensors")
    lora = {"targets": ["wide", "narrow"]}
    job = lora_job(lora, {"exported": "model.pt2"}, ROWS, precision=precision, mesh={"shard": 3})

    def load_merged(folder):
        model = Regression().to(dtype)
        model.load_state_dict(load_file(folder / "model.safetensors"))
        return model

    data = {"x": data["x"].to(dtype)}
    assert assert_exports_agree(cli, job, base.to(dtype), data, own_loss, load_merged)[1] == []
    adapter = load_file(cli.folder / "adapter/adapter_model.safetensors")
    a, b = (adapter[f"base_model.model.wide.lora_{one}.weight"] for one in "AB")
    # The documented order of the operations gives the bits.
    update = sum(b[:, k, None] * a[k] for k in range(3)) * (5 / 3)
    assert torch.equal(load_merged(cli.folder / "merged").wide.weight, base.wide.weight + update)


def test_a_random_base_is_exported_only_by_a_merge(cli):
    job_id, val_loss = train(cli, lora_job(model={"llama": TINY_LLAMA}, mesh={"tensor": 2}))
    (warning,) = export_twice(cli, job_id, "adapter")
    assert "initial weights, which are random" in warning
    assert peft.PeftConfig.from_pretrained(cli.folder / "adapter").base_model_name_or_path is None
    export_twice(cli, job_id, "merged", merge=True)
    loss = next_token_loss(load(cli.folder / "merged"), **tokens(cli))
    assert loss.item() == pytest.approx(val_loss, rel=1e-5)


def test_an_exported_adapter_starts_another_job(cli):
    save_model(cli)
    job = lora_job({"also_train": ["norm"], "targets": ["v_proj", "up_proj"]})
    job_id, val_loss = train(cli, job)
    cli("export", job_id, "first")
    model = {"hugging_face": "model", "lora": {"from": "first"}}
    second, again = train(cli, job | {"model": model, "steps": 1, "optimizer": {"sgd": {"lr": 0}}})
    assert again == val_loss
    cli("export", second, "second")
    assert files_of(cli.folder / "second") == files_of(cli.folder / "first")


def test_the_two_kinds_of_export_never_mix_in_a_folder(cli):
    save_model(cli)
    save_tokenizer(cli.folder / "model")
    job_id, _ = train(cli, lora_job(steps=1))
    export_twice(cli, job_id, "adapter")
    export_twice(cli, job_id, "merged", merge=True)
    assert "(adapter_config.json)" in cli("export", job_id, "adapter", "--merge", code=2).stderr
    assert "(model.safetensors)" in cli("export", job_id, "merged", code=2).stderr
    assert "(model.safetensors)" in cli("run", "job.yaml", "--out", "merged", code=2).stderr
    for name, merge in (("adapter", True), ("merged", False)):
        with pytest.raises(ValueError, match="holds weights in another form"):
            export_from_python(cli, job_id, name, merge=merge)

    # Transformers would take a config.json to mean that the base is in the same folder.
    for name in ("merged", "merged-python"):
        (cli.folder / name / "model.safetensors").unlink()
    assert export_twice(cli, job_id, "merged")[0].endswith(".stale: config.json")

    for path in cli.folder.glob("model/tokenizer*"):
        path.unlink()
    cli("run", "job.yaml", "--out", "adapter")
    assert {path.suffix for path in cli.folder.glob("adapter/tokenizer*")} == {".stale"}


def test_what_makes_no_sense_is_refused(cli):
    save_model(cli)
    job_id, _ = train(cli, lora_job(steps=1))
    for flags, cause in [
        (["--format", "sharded"], "whose shards lack the base"),
        (["--format", "sharded", "--merge"], "whose shards lack the base"),
        (["--format", "sliced"], "PEFT reads an adapter from one file"),
        (["--max-shard-size", "1KB"], "PEFT reads an adapter from one file"),
    ]:
        assert cause in cli("export", job_id, "out", *flags, code=2).stderr
    with pytest.raises(ValueError, match="PEFT reads an adapter from one file"):
        export_from_python(cli, job_id, "out", max_shard_size=1000)
    refusal = cli("run", cli.write(folder_job()), "--out", "out", "--merge", code=2).stderr
    assert "--merge needs a job with model.lora" in refusal
    assert "job j-" not in refusal
    assert not files_of(cli.folder / "out")


def test_a_base_that_cannot_be_downloaded(cli):
    save_model(cli)
    shutil.copytree(cli.folder / "model", cli.folder / "root/model")
    flags = ["--data-root", f"models={cli.folder / 'root'}"]
    cli.start_coordinator()
    cli.start_worker("own", 1, flags=flags)
    job_id, _ = train(cli, lora_job(model={"hugging_face": "root://models/model"}, steps=1))
    assert "is in a data root" in export_twice(cli, job_id, "adapter")[0]
    assert "merge it with PEFT" in cli("export", job_id, "out", "--merge", code=2).stderr
    with pytest.raises(ValueError, match="from the data root root://models/model"):
        export_from_python(cli, job_id, "out", merge=True)

    job_id, _ = train(cli, lora_job(steps=1))
    weights = (cli.folder / "model/model.safetensors").read_bytes()
    (stored,) = (
        one for one in cli.folder.glob("coordinator/files/*") if one.read_bytes() == weights
    )
    flip_bit(stored, len(weights) - 1)
    cause = "cannot read the base model's model/model.safetensors"
    assert cause in cli("export", job_id, "out", "--merge", code=2).stderr
    with pytest.raises(OSError, match=cause):
        export_from_python(cli, job_id, "out", merge=True)
    assert not files_of(cli.folder / "out")


@pytest.mark.parametrize("has_lora", [False, True])
def test_the_tokenizer_that_trained_replaces_the_models(cli, has_lora):
    save_model(cli)
    for name in ("tokenizer.model", "chat_template.jinja", "tokenizer_config.json", "LICENSE"):
        (cli.folder / "model" / name).write_text("{}")
    tokenizer = save_tokenizer(cli.folder / "other")
    tokenizer.chat_template = {"default": "{{ 1 }}", "tool_use": "{{ 2 }}"}
    tokenizer.save_pretrained(cli.folder / "other")
    own = files_of(cli.folder / "other")
    (cli.folder / "other/generation_config.json").write_text("{}")
    (cli.folder / "rows.jsonl").write_text('{"text": "the cat is singing."}\n' * 20)
    data = {"dataset": "rows.jsonl", "tokenizer_folder": "other", "sequence_length": 9}
    job = lora_job(data=data, steps=1)
    job_id, _ = train(
        cli, warm(cli, job if has_lora else job | {"model": {"hugging_face": "model"}})
    )

    export_twice(cli, job_id, "out")

    kept = {
        name: files_of(cli.folder / "model")[name] for name in ("LICENSE", "generation_config.json")
    }
    files = files_of(cli.folder / "out").items()
    assert {
        k: v for k, v in files if not k.startswith(("adapter_", "config", "model."))
    } == own | kept


@pytest.mark.full
def test_a_base_from_the_hub_is_named_with_its_commit(cli):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    data = {"input_ids": tokens(cli)["input_ids"][:2], "labels": tokens(cli)["labels"][:2].clone()}
    save_file(data, cli.folder / "rows.safetensors")
    job = lora_job(model={"hugging_face": f"hf://{name}"}, data=ROWS, steps=1, batch_size=2)
    job_id, val_loss = train(cli, job | {"optimizer": {"adamw": {"lr": 1e-3}}})
    assert export_twice(cli, job_id, "adapter") == []
    model = peft.AutoPeftModelForCausalLM.from_pretrained(
        cli.folder / "adapter", dtype=torch.float32
    )
    config, source = model.peft_config["default"], cli.first_run(job_id)["spec"]["model"]
    assert source["hugging_face"] == f"hf://{config.base_model_name_or_path}@{config.revision}"
    assert next_token_loss(model, **data).item() == pytest.approx(val_loss, rel=1e-4)
    export_twice(cli, job_id, "merged", merge=True)
    wanted = model.merge_and_unload().state_dict()
    torch.testing.assert_close(
        load(cli.folder / "merged").state_dict(), wanted, rtol=1e-6, atol=1e-6
    )
