"""Where a class of Transformers gets its config and its weights, and what its export holds."""

import json
import shutil

import numpy as np
import oracle
import pytest
import torch
import transformers
from class_jobs import MODEL, assert_same_updates, class_job, tensor_shapes, warm, write_rows
from harness import assert_same_exports, on_meshes, sweep
from model_folders import edit_config
from safetensors.torch import load_file, save_file
from small_models import load_eager, save_small, small_config

pytestmark = pytest.mark.usefixtures("shared_cluster")
full = pytest.mark.full

STANDING = {"steps": 1, "optimizer": {"sgd": {"lr": 0}}}


def test_a_job_file_alone_trains_a_folder_and_the_second_run_needs_no_export(cli):
    model = save_small("gemma2", cli.folder / "model")
    # Python would import this in place of the real one, and the config names it too.
    for folder in (cli.folder, cli.folder / "model"):
        (folder / "transformers.py").write_text("open('ran', 'w')")
    edit_config(cli, auto_map={"AutoModelForCausalLM": "transformers.Model"})
    data = {"tokens": "tokens.npy", "sequence_length": 9, "shuffle": False}
    path = cli.write(class_job(model={"hugging_face": "model"}, data=data))

    first = cli("run", path, "--out", "out")
    second = cli("run", path, "--set", "data.sequence_length=17")

    assert "exporting the graph" in first.stderr
    assert "not the code that the config's auto_map names" in first.stderr
    assert "exporting" not in second.stderr
    assert not (cli.folder / "ran").exists()
    samples = oracle.samples_of(np.load(cli.folder / "tokens.npy"), 9)
    out = cli.folder / "out"
    assert_same_updates(out, load_eager(out), model, samples, class_job())


@full
def test_a_class_trains_on_text_that_a_worker_tokenises(cli):
    model = save_small("olmo2", cli.folder / "model", vocab_size=256)
    text = "the café is open, and a bird sings. ".encode() * 5
    (cli.folder / "rows.txt").write_bytes(text)
    data = {"text": "rows.txt", "tokenizer": "bytes", "sequence_length": 9, "shuffle": False}
    job = class_job(data=data, mesh={"shard": 2})

    cli.run(job)

    samples = oracle.samples_of(np.array(list(text)), 9)
    assert_same_updates(cli.folder / "out", load_eager(cli.folder / "out"), model, samples, job)


@full
def test_a_damaged_entry_of_the_cache_is_made_again(cli):
    save_small("olmo2", cli.folder / "model")
    write_rows(cli.folder)
    path = cli.write(warm(cli, class_job()))
    (graph,) = (cli.folder / "cache").rglob("graph.pt2")
    graph.write_bytes(graph.read_bytes().replace(b"aten.mul", b"aten.div"))
    assert "exporting the graph" in cli("plan", path).stderr


RANDOM_STARTS = [
    "gemma3_text",
    "gpt_oss",
    "marian",
    "mixtral",
    "modernbert-decoder",
    "qwen3_5_text",
]


@pytest.mark.parametrize("model_type", sweep(RANDOM_STARTS, quick=["modernbert-decoder"]))
def test_random_weights_have_the_distributions_of_transformers(cli, model_type):
    config = small_config(model_type)
    config.save_pretrained(cli.folder / "model")
    torch.manual_seed(0)
    stock = transformers.AutoModelForCausalLM.from_config(config)
    stock.save_pretrained(cli.folder / "stock")
    write_rows(cli.folder)
    job = class_job(model=MODEL | {"init": "RANDOM"}, **STANDING)

    assert_same_exports(cli, cli.run(warm(cli, on_meshes(job, {"shard": 3}))))

    out = cli.folder / "out/reference"
    assert tensor_shapes(cli.folder / "stock").items() <= tensor_shapes(out).items()
    found = load_eager(out).state_dict()
    for name, wanted in stock.state_dict().items():
        if wanted.std() == 0 or "embed_positions" in name:
            assert found[name].equal(wanted), name
        elif wanted.numel() > 500:
            assert 0.85 < found[name].std() / wanted.std() < 1.15, name
            assert (found[name] == 0).equal(wanted == 0), name
            if model_type == "modernbert-decoder":
                assert found[name].abs().max() < 1.05 * wanted.abs().max(), name


@full
def test_config_changes_the_class_and_reaches_the_export(cli):
    save_small("gemma3_text", cli.folder / "model")
    data = write_rows(cli.folder)
    changes = {"num_hidden_layers": 2, "final_logit_softcapping": 2, "sliding_window": 2}
    job = warm(cli, class_job(model=MODEL | {"config": changes}))

    result = cli.run(job)

    assert "the model has no use for model.layers.2" in result["warnings"][0]
    trained = load_eager(cli.folder / "out")
    assert (len(trained.model.layers), trained.config.final_logit_softcapping) == (2, 2.0)
    model = type(trained).from_pretrained(
        cli.folder / "model", config=trained.config, attn_implementation="eager"
    )
    assert_same_updates(cli.folder / "out", trained, model, data, job)


@full
@pytest.mark.parametrize(
    ("model", "config", "words"),
    [
        ({"config": {"sliding_windw": 3}}, {}, "did you mean sliding_window?"),
        ({"config": {"dtype": "bfloat16"}}, {}, "give the job a `precision`"),
        ({"config": {"hidden_size": "wide"}}, {}, "Transformers refuses its config"),
        ({"task": "image_classification"}, {}, "give model.task as causal_lm or sequence_classif"),
        ({}, {"model_type": "my_own", "auto_map": {}}, "code in a model's folder is never run"),
        ({}, {"quantization_config": {"quant_method": "fp8"}}, "dequantise the model"),
        ({}, {"intermediate_size": 40}, "does not fit the model"),
        ({}, {"use_bidirectional_attention": True}, "its tokens see later ones"),
    ],
)
def test_what_cannot_be_followed_is_refused(cli, model, config, words):
    save_small("gemma3_text", cli.folder / "model")
    write_rows(cli.folder)
    edit_config(cli, **config)
    assert words in cli.refusal(class_job(model=MODEL | model))


@full
def test_a_long_loop_over_tokens_and_too_few_positions_are_refused(cli):
    write_rows(cli.folder, length=2000)
    save_small("rwkv", cli.folder / "model")
    assert "loops over the tokens" in cli.refusal(class_job())
    save_small("opt", cli.folder / "model")
    assert "it has positions for 64 tokens, and a sample has 2000" in cli.refusal(class_job())


def test_a_missing_python_or_package_is_named_with_the_pip_command(cli):
    small_config("olmo2").save_pretrained(cli.folder / "model")
    (cli.folder / "hidden").mkdir()
    (cli.folder / "hidden/torch.py").write_text("raise ModuleNotFoundError(name='torch')")
    cli.env["PYTHONPATH"] += f":{cli.folder}/hidden"
    assert "needs the Python package torch; run `pip install 'lockstep[all]'`" in cli.refusal(
        class_job()
    )
    cli.env["LOCKSTEP_PYTHON"] = "no-such-python"
    assert "pip install 'lockstep[all]'" in cli.refusal(class_job())


@full
def test_a_head_that_differs_from_its_tied_embedding_is_untied(cli):
    save_small("gemma3_text", cli.folder / "model")
    data = write_rows(cli.folder)
    path = cli.folder / "model/model.safetensors"
    weights = load_file(path)
    job = class_job()
    for factor in (1, 2):
        head = {"lm_head.weight": weights["model.embed_tokens.weight"] * factor}
        save_file(weights | head, path, {"format": "pt"})

        result = cli.run(job)

        assert ("they train untied" in str(result.get("warnings"))) == (factor == 2)
        out = cli.folder / "out"
        assert_same_updates(out, load_eager(out), load_eager(path.parent), data, job)


@full
@pytest.mark.parametrize("model_type", ["gemma3", "gemma4", "qwen3_5"])
def test_the_language_model_of_a_folder_with_an_image_tower_trains(cli, model_type):
    tower = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "position_embedding_size": 16,
    }
    changes = {"vision_config": tower} if model_type == "gemma4" else {}
    folder = cli.folder / "model"
    save_small(model_type, folder, transformers.AutoModelForImageTextToText, **changes)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    data = write_rows(cli.folder)
    # In a second step, this Qwen3.5 would make one rounding of its weights 10,000 times larger.
    job = warm(cli, on_meshes(class_job(steps=1), {"shard": 2}, {"pipeline": 2}))
    result = cli.run(job)

    assert_same_exports(cli, result)
    out = cli.folder / "out/reference"
    assert_same_updates(out, load_eager(out), model, data, job)
    has_all = tensor_shapes(out) == tensor_shapes(folder)
    assert tensor_shapes(out).items() <= tensor_shapes(folder).items()
    assert ("keep their values" if has_all else "an export will lack them") in str(
        result["warnings"]
    )


@full
def test_weights_come_back_from_every_form_of_export(cli):
    model = save_small("mixtral", cli.folder / "model")
    model.to(torch.bfloat16).save_pretrained(cli.folder / "split", max_shard_size="20KB")
    write_rows(cli.folder)
    job = cli.run(class_job(model=MODEL | {"hugging_face": "split"}, mesh={"tensor": 2}))
    trained = (cli.folder / "out/model.safetensors").read_bytes()
    for form in ("sliced", "sharded"):
        cli("export", job["id"], form, "--format", form)
        cli.run(class_job(model=MODEL | {"weights": {"from": form}}, mesh={"shard": 3}, **STANDING))
        assert (cli.folder / "out/model.safetensors").read_bytes() == trained
    cli("export", job["id"], "narrow", "--dtype", "bf16", "--exclude", "*.experts.1.*")
    wide, narrow = (
        load_file(cli.folder / name / "model.safetensors") for name in ("out", "narrow")
    )
    assert narrow.keys() == {name for name in wide if ".experts.1." not in name}
    assert all(tensor.equal(wide[name].bfloat16()) for name, tensor in narrow.items())


@full
def test_a_model_in_a_data_root_takes_the_graph_that_prepare_wrote(cli):
    save_small("phi3", cli.folder / "model")
    write_rows(cli.folder)
    wanted = cli.run(class_job())["runs"][0]["fingerprint"]
    assert cli("prepare", "job.yaml", "--out", "made").stdout == "model.graph: made/graph.pt2\n"
    shutil.copytree(cli.folder / "model", cli.folder / "root/model")
    cli.env["LOCKSTEP_PYTHON"] = "no-such-python"

    def run(code, **fields):
        job = class_job(model={"hugging_face": "root://big/model"} | fields)
        return cli("run", cli.write(job), "--data-root", "big=root", "--json", code=code)

    assert "run `lockstep prepare`" in run(2).stderr
    assert json.loads(run(0, graph="made/graph.pt2").stdout)["runs"][0]["fingerprint"] == wanted
    assert "it was made for" in run(2, graph="made/graph.pt2", config={"rms_norm_eps": 1}).stderr
    edit_config(cli, rms_norm_eps=1.0)
    shutil.copy(cli.folder / "model/config.json", cli.folder / "root/model")
    assert "it was made for another" in run(2, graph="made/graph.pt2").stderr


@full
def test_a_llama_gets_the_fused_kernels_of_the_built_in_one(cli):
    save_small("llama", cli.folder / "model")
    write_rows(cli.folder)
    operators = []
    for model in (MODEL, {"hugging_face": "model"}):
        cli.run(class_job(model=model, profile={"steps": [1, 1]}))
        events = json.loads((cli.folder / "out/profile.json").read_text())["traceEvents"]
        operators.append(
            sorted(event["name"] for event in events if "Fused" in event.get("name", ""))
        )
    assert len(set(operators[0])) >= 4
    assert operators[0] == operators[1]
