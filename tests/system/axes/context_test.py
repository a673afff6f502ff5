"""Rows of tokens that are cut along the context axis."""

import answers
import numpy as np
import padding
import pytest
import torch
from class_jobs import MODEL, class_job, warm, write_rows
from harness import TINY_LLAMA, assert_same_exports, on_meshes, read_metrics, sweep, tiny_job
from mixtures import assert_matches_in_fp64, write_packed_rows
from model_folders import GPT2, SLIDING, save_model
from safetensors.torch import save_file
from small_models import POPULAR, save_small

pytestmark = pytest.mark.usefixtures("shared_cluster")
full = pytest.mark.full

BUILT_IN = {
    "llama": TINY_LLAMA | {"tie_word_embeddings": True},
    "qwen2": TINY_LLAMA | SLIDING,
    "gpt2": GPT2 | {"n_positions": 32, "n_head": 4},
}
DROPOUTS = {"gpt2": {"attn_pdrop": 0.2, "resid_pdrop": 0.2, "embd_pdrop": 0.2}}
SGD = {"sgd": {"lr": 0.05}}


def fallbacks(cli, job):
    return cli.json("plan", cli.write(job))["runs"][0].get("fallbacks", [])


@pytest.mark.parametrize("family", BUILT_IN)
@pytest.mark.parametrize("cut", [{"context": 3}, {"context": 2, "tensor": 2}], ids=str)
def test_a_cut_built_in_model_matches_transformers(cli, family, cut):
    model = save_model(cli, family, BUILT_IN[family])
    if family != "gpt2":
        # In fp64 a built-in model has its rotary frequencies in fp64 too.
        model.double().model.rotary_emb.inv_freq = 1e4 ** -(torch.arange(3).double() / 3)
    packs = family == "llama"
    data = write_packed_rows(cli.folder) if packs else write_rows(cli.folder, length=11)
    job = class_job(model={"hugging_face": "model"}, precision="FP64", cut=cut | {"data": 2})

    assert_same_exports(cli, cli.run(on_meshes(job, cut)))

    assert_matches_in_fp64(cli.folder / "out/reference", model, data, job)
    assert not fallbacks(cli, job)


OTHERS = ["gemma2", "gpt2", "opt", "gpt_neox", "cohere", "glm4", "bloom", "llama4_text"]
# These pass values between tokens by other means than our attention, and so gather their rows.
GATHERING = ["qwen3_5_text", "bloom", "llama4_text"]


@pytest.mark.parametrize("model_type", sweep(POPULAR + OTHERS, quick=["gemma3_text", "bloom"]))
def test_a_cut_class_matches_itself_uncut(cli, model_type):
    save_small(model_type, cli.folder / "model")
    write_rows(cli.folder, length=11)
    job = class_job(precision="FP64", cut={"context": 4, "data": 2})
    job["compare"] = {"candidates": [{"mesh": {"context": 3}}, {"cut": {"context": 1}}]}

    done = cli.run(warm(cli, job))

    assert [run["verdict"] for run in done["runs"][1:]] == ["IDENTICAL", "EQUIVALENT"]
    assert bool(fallbacks(cli, job)) == (model_type in GATHERING)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("arithmetic", ["PORTABLE", "VENDOR"])
@pytest.mark.parametrize("rows", sweep(padding.KINDS, quick=["padded_documents"]))
def test_masks_and_dropout_do_not_depend_on_the_cut(cli, family, arithmetic, rows):
    save_file(padding.rows_of(rows), cli.folder / "rows.safetensors")
    config = BUILT_IN[family] | DROPOUTS.get(family, {"attention_dropout": 0.2})
    data = {"tensors": "rows.safetensors"}
    job = tiny_job(
        model={family: config},
        data=data,
        validation={"data": data},
        arithmetic=arithmetic,
        precision="FP64",
        optimizer=SGD,
        cut={"context": 2, "tensor": 2, "data": 2},
    )
    candidate = {"name": "cut", "mesh": {"context": 2}, "recompute": True}

    assert_same_exports(cli, cli.run(job | {"compare": {"candidates": [candidate]}}))

    found = read_metrics(cli.folder / "out/cut")
    cli.run(job | {"cut": {"data": 1}})
    wanted = read_metrics(cli.folder / "out")
    for name in ("loss", "grad_norm", "val_loss", "val_accuracy"):
        assert found[name] == pytest.approx(wanted[name], rel=1e-9), name


@pytest.mark.parametrize("model", [{"hugging_face": "model"}, MODEL], ids=["built-in", "class"])
def test_the_length_may_change_from_step_to_step(cli, model):
    config = {"num_attention_heads": 12, "num_key_value_heads": 3, "attention_dropout": 0.1}
    save_model(cli, "llama", TINY_LLAMA | config)
    answers.write_answers(cli.folder / "answers", [3, 20, 9, 2, 17, 5])
    job = answers.answers_job(model=model, batch_size=1, steps=6, precision="FP64", optimizer=SGD)
    candidate = {"cut": {"context": 7}, "mesh": {"context": 3}}

    done = cli.run(warm(cli, job | {"compare": {"candidates": [candidate]}}))

    assert done["verdict"] == "EQUIVALENT"
    assert len(set(read_metrics(cli.folder / "out/reference")["tokens"])) > 2
    # A batch of 8 tokens is too short for 12 slices, and gets more padding.
    job |= {"model": model | {"config": {"attention_dropout": 0}}}
    losses = []
    for slices in (1, 12):
        cli.run(warm(cli, job | {"cut": {"context": slices}}))
        losses.append(read_metrics(cli.folder / "out")["loss"])
    assert losses[1] == pytest.approx(losses[0], rel=1e-9)


@pytest.mark.parametrize("length", sweep([2048, 16384], quick=[2048]))
def test_four_ranks_each_keep_under_a_third_of_the_activations(cli, length):
    np.save(cli.folder / "long.npy", np.random.default_rng(0).integers(101, size=length))
    wide = {"hidden_size": 128, "intermediate_size": 344, "num_hidden_layers": 4}
    job = tiny_job(
        model={"llama": TINY_LLAMA | wide},
        data={"tokens": "long.npy", "sequence_length": length},
        batch_size=1,
        steps=2,
    )
    kept = {}
    for ranks in (1, 4):
        spread = job | {"mesh": {"context": ranks}}
        done = cli.run(spread)
        records = cli.json("memory", done["id"])["records"]
        kept[ranks] = max(int(one["allocated_bytes"]) for one in records) - int(
            records[0]["allocated_bytes"]
        )
        planned = cli.json("plan", cli.write(spread))["runs"][0]["ranks"][0]["peak_tensor_bytes"]
        assert int(planned) == pytest.approx(int(done["runs"][0]["peak_tensor_bytes"]), rel=0.15)

    print(f"activations: {kept}, a ratio of {kept[4] / kept[1]:.3f}")
    assert kept[4] <= 0.3 * kept[1]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (
            {"mesh": {"context": 5}},
            "has 4; for cut.context and mesh.context, these sizes work: 1, 2, 3, 4",
        ),
        (
            {"cut": {"context": 3, "tensor": 2}},
            "2 in each tensor slice; for cut.context and mesh.context, these sizes work: 1, 2\n",
        ),
        ({"mesh": {"context": 2}, "cut": {"context": 1}}, "mesh.context is 2, but cut.context 1"),
        ({"cut": {"context": 0}}, "cut.context is 0"),
        ({"cut": {"context": 2, "spatial": 2}}, "use context for tokens"),
        (
            {"mesh": {"context": 3}, "data": {"tokens": "tokens.npy", "sequence_length": 2}},
            "these sizes work: 1, 2\n",
        ),
        (
            {
                "mesh": {"context": 2},
                "model": {"layers": [{"linear": {"in_features": 4, "out_features": 2}}]},
                "data": {"synthetic": {"samples": 8, "shape": [4]}},
                "loss": "mse",
            },
            "needs rows of tokens",
        ),
    ],
)
def test_a_cut_that_cannot_work_is_refused(cli, changes, words):
    assert words in cli.refusal(tiny_job(**changes))


def test_heads_that_do_not_divide_get_a_warning(cli):
    assert (
        "does not divide the 4 heads"
        in cli("plan", cli.write(tiny_job(mesh={"context": 3}))).stderr
    )
    assert "heads" not in cli("plan", cli.write(tiny_job(mesh={"context": 2}))).stderr
