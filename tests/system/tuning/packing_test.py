"""Answers, packed or not, train as each sample does on its own in Transformers."""

import answers
import numpy as np
import pytest
import torch
from answers import LENGTHS, answers_job, packed_job, write_answers
from class_jobs import MODEL, warm
from harness import TINY_LLAMA, assert_same_exports, on_meshes, read_metrics, sweep, tiny_job
from model_folders import GPT2, SLIDING, load, save_model
from small_models import load_eager, save_small

pytestmark = pytest.mark.usefixtures("shared_cluster")

FAMILIES = {
    "llama": TINY_LLAMA | {"tie_word_embeddings": True},
    "qwen2": TINY_LLAMA | SLIDING,
    "gpt2": GPT2 | {"n_positions": 32},
}


def assert_trains_alike(cli, job, model, samples, load_export=load):
    cli.run(warm(cli, job))
    curves = answers.train(model, job, lambda: answers.mean_loss(model, samples))
    answers.assert_curves(cli.folder / "out", curves)
    trained = load_export(cli.folder / "out").state_dict()
    torch.testing.assert_close(trained, model.state_dict(), rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("make_job", [packed_job, answers_job])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_batch_has_the_gradients_of_its_samples_alone(cli, family, make_job):
    model = save_model(cli, family, FAMILIES[family])
    samples = write_answers(cli.folder / "answers")

    assert_trains_alike(cli, make_job(mesh={"shard": 3}), model, samples)

    targets = sum(int((labels[1:] != -100).sum()) for _, labels in samples)
    assert read_metrics(cli.folder / "out")["targets"] == [targets] * 3


CLASSES = ["gemma2", "cohere", "gpt_oss", "granite", "phi", "qwen3_moe", "gemma3_text"]


@pytest.mark.parametrize("model_type", sweep(CLASSES, quick=["gemma2"]))
def test_a_class_keeps_the_documents_of_a_row_apart(cli, model_type):
    model = save_small(model_type, cli.folder / "model")
    samples = write_answers(cli.folder / "answers")
    job = packed_job(model=MODEL, steps=2, cut={"data": 2}, optimizer={"sgd": {"lr": 0.01}})
    assert_trains_alike(cli, job, model, samples, load_eager)


# Attention takes 256 queries at a time, and the head 256 targets.
LONG = [700, 3, 255, 257, 600, 90, 513]


@pytest.mark.parametrize("packs", [True, False])
@pytest.mark.parametrize(
    "model_type", sweep(["mistral", "gemma2", "gpt_oss", "llama"], quick=["mistral", "gemma2"])
)
def test_long_rows_with_windows_caps_and_sinks(cli, model_type, packs):
    window = {} if model_type == "llama" else {"sliding_window": 300}
    model = save_small(model_type, cli.folder / "model", max_position_embeddings=1024, **window)
    samples = write_answers(cli.folder / "answers", LONG)
    data = {"packing": packs, "sequence_length": 900}
    job = answers_job(data, steps=1, batch_size=3 if packs else len(LONG), cut={"data": 2})
    assert_trains_alike(cli, job, model, samples, load_eager)


@pytest.mark.parametrize("model_type", sweep(["llama", "mistral", "gemma2"], quick=["mistral"]))
def test_no_tensor_grows_with_the_square_of_a_row(cli, model_type):
    length = 8192
    save_small(model_type, cli.folder / "model", max_position_embeddings=length)
    write_answers(cli.folder / "answers", [length - 100, 100])
    job = answers_job({"packing": True, "sequence_length": length}, steps=1, batch_size=1)

    peak = int(cli.run(warm(cli, job))["runs"][0]["peak_tensor_bytes"])

    # A mask has a byte for each pair of tokens, and attention makes a copy of it in fp32.
    assert peak < (4 if model_type == "gemma2" else 1) * length * length


def test_the_bits_are_the_same_on_every_axis(cli):
    save_model(cli, settings=TINY_LLAMA | {"attention_dropout": 0.1})
    write_answers(cli.folder / "answers", np.random.default_rng(3).integers(2, 30, 60))
    validation = {"data": {"prepared": "answers"}, "every": 2}
    job = packed_job(batch_size=7, steps=4, cut={"data": 3, "tensor": 2}, validation=validation)
    meshes = [{"shard": 3, "tensor": 2}, {"pipeline": 2, "replicate": 2}]

    done = cli.run(on_meshes(job, *meshes))

    assert_same_exports(cli, done)
    curves = [read_metrics(cli.folder / "out" / run["name"]) for run in done["runs"]]
    assert len({str((one["val_loss"], one["val_accuracy"])) for one in curves}) == 1


@pytest.mark.parametrize("packs", [True, False])
def test_another_cut_only_rounds_differently(cli, packs):
    settings = GPT2 | {"n_positions": 32, "n_head": 4, "resid_pdrop": 0.1, "attn_pdrop": 0.1}
    save_model(cli, "gpt2", settings)
    write_answers(cli.folder / "answers")
    job = answers_job({"packing": packs}, batch_size=4)
    job["compare"] = {"candidates": [{"cut": {"data": 3, "tensor": 2}}]}
    assert cli.run(job)["verdict"] == "EQUIVALENT"


def test_little_of_a_chat_set_is_padding_and_plan_says_so(cli):
    lengths = np.random.default_rng(0).lognormal(5.5, 0.8, 70_000).astype(int).clip(2, 2048)
    write_answers(cli.folder / "answers", lengths // 8 + 2)
    data = {"packing": True, "sequence_length": 258}
    path = cli.write(answers_job(data, model={"llama": TINY_LLAMA}, steps=None, epochs=2))

    (run,) = cli.json("plan", path)["runs"]

    (source,) = run["sources"]
    assert (int(source["samples"]), int(source["tokens"])) == (70_000, (lengths // 8 + 2).sum())
    assert source["padding"] == pytest.approx(1 - int(source["tokens"]) / int(source["rows"]) / 258)
    assert source["padding"] < 0.01
    assert run["spec"]["steps"] == -(-2 * int(source["rows"]) // len(LENGTHS))
    assert "Hello" in cli("plan", path).stdout


def test_a_batch_is_padded_only_to_its_longest_row(cli):
    write_answers(cli.folder / "answers", [3, 4, 20, 5])
    data = {"sequence_length": 4096, "shuffle": False}
    cli.run(answers_job(data, model={"llama": TINY_LLAMA}, batch_size=2, cut={"data": 2}))
    assert read_metrics(cli.folder / "out")["tokens"] == [16, 48, 16]


def test_a_long_sample_is_refused_unless_it_may_be_truncated(cli):
    model = save_model(cli)
    samples = write_answers(cli.folder / "answers")
    error = cli.refusal(answers_job({"sequence_length": 16}))
    assert "3 samples of more than 16 tokens, and the longest has 30" in error

    job = answers_job({"sequence_length": 16, "truncate": True})
    assert_trains_alike(cli, job, model, [(ids[:16], labels[:16]) for ids, labels in samples])
    short = answers_job({"sequence_length": 2, "truncate": True})
    assert "with no target" in cli("plan", cli.write(short)).stderr


def test_a_mix_gives_each_source_its_share_and_its_own_epochs(cli):
    model = save_model(cli)
    first = write_answers(cli.folder / "answers", [5, 9, 7])
    second = write_answers(cli.folder / "others", [4], seed=1)
    tokens = torch.from_numpy(np.load(cli.folder / "tokens.npy")[:20])
    np.save(cli.folder / "tokens.npy", tokens.numpy())
    sources = [{"prepared": "answers"}, {"prepared": "others"}, {"tokens": "tokens.npy"}]
    mix = [
        source | {"weight": weight} for source, weight in zip(sources, (0.3, 0.5, 0.2), strict=True)
    ]
    job = answers_job(batch_size=10, mesh={"shard": 3}) | {
        "data": {"mix": mix, "sequence_length": 10}
    }

    assert_trains_alike(
        cli, job, model, first + second * 5 + [(row, row) for row in tokens.split(10)]
    )


def test_what_cannot_be_packed_or_mixed_is_refused(cli):
    write_answers(cli.folder / "answers")
    write_answers(cli.folder / "pairs", kind="pairs")
    write_answers(cli.folder / "wide", vocabulary=5000)
    save_small("qwen3_5_text", cli.folder / "model")
    assert "apart" in cli.refusal(warm(cli, packed_job(model=MODEL)))

    def refusal(**data):
        return cli.refusal(tiny_job(data={"sequence_length": 32} | data))

    assert "packing applies only to" in refusal(tokens="tokens.npy", packing=True)
    assert "mix[0].weight is missing" in refusal(mix=[{"prepared": "answers"}])
    assert "has pairs of answers" in refusal(prepared="pairs")
    assert "use the model's own tokenizer" in refusal(prepared="wide")
    (cli.folder / "answers/targets.npy").unlink()
    assert "lacks targets.npy" in refusal(prepared="answers")
