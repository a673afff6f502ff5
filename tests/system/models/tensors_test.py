"""Files of tokens and tensors train as their libraries read them, or are refused at submission."""

import json

import lockstep
import numpy as np
import oracle
import pytest
import tokenizers
import torch
import transformers
from harness import TINY_LLAMA, tiny_job
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

pytestmark = pytest.mark.usefixtures("shared_cluster")

ROWS = {"tensors": "rows.safetensors", "shuffle": False}
INTEGERS = ["uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64", "bool"]
FLOATS = ["float16", "bfloat16", "float32", "float64"]


class Witness(torch.nn.Module):
    """Keeps its last batch in buffers, so that the export shows what the model saw."""

    def __init__(self, example):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        for name, column in example.items():
            self.register_buffer(f"seen_{name}", torch.zeros_like(column))

    def forward(self, batch):
        for name, column in batch.items():
            self.get_buffer(f"seen_{name}").copy_(column)
        return self.weight.mean()


def witness_job(cli, example, data=ROWS):
    program = torch.export.export(Witness(example), (example,))
    torch.export.save(program, cli.folder / "model.pt2")
    rows = len(next(iter(example.values())))
    return tiny_job(model={"exported": "model.pt2"}, data=data, steps=1, batch_size=rows)


def test_every_dtype_of_safetensors_arrives_with_its_values(cli):
    generator = torch.Generator().manual_seed(0)
    data = {
        name: torch.randn(4, 3, generator=generator).to(getattr(torch, name)) for name in FLOATS
    }
    for name in INTEGERS:
        numbers = torch.randint(-(2**62), 2**62, (4, 3), generator=generator)
        data[name] = (numbers > 0) if name == "bool" else numbers.to(getattr(torch, name))
    data["uint64"] = data["int64"].abs().to(torch.uint64)
    save_file(data, cli.folder / "rows.safetensors", metadata={"any": "thing"})
    want = {
        name: column.to(torch.float32 if name in FLOATS else torch.int64, copy=True)
        for name, column in load_file(cli.folder / "rows.safetensors").items()
    }
    cli.run(witness_job(cli, want))
    state = load_file(cli.folder / "out/model.safetensors")
    torch.testing.assert_close({name: state[f"seen_{name}"] for name in want}, want, rtol=0, atol=0)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_each_npy_format_arrives_as_numpy_reads_it(cli, version):
    path = cli.folder / "tokens.npy"
    with open(path, "wb") as file:
        np.lib.format.write_array(file, np.arange(60000, 60013, dtype=np.uint16), version)
    path.write_bytes(path.read_bytes().replace(b"False", b"True "))  # This is fortran_order.
    want = torch.from_numpy(np.load(path)[:12].astype(np.int64)).view(3, 4)
    data = {"tokens": "tokens.npy", "sequence_length": 4, "shuffle": False}
    cli.run(witness_job(cli, {"input_ids": want}, data))
    assert load_file(cli.folder / "out/model.safetensors")["seen_input_ids"].equal(want)


def test_bytes_that_belong_to_no_tensor_are_refused_as_by_safetensors(cli):
    path = cli.folder / "rows.safetensors"
    save_file({"input_ids": torch.ones(8, 5).long(), "labels": torch.ones(8, 5).long()}, path)
    size = path.write_bytes(2 * path.read_bytes()) // 2
    with pytest.raises(SafetensorError):
        load_file(path)
    assert f"has {size} bytes after its last tensor" in cli.refusal(tiny_job(data=ROWS))


def test_one_refusal_has_the_faults_of_both_data_sets_and_of_every_run(cli):
    ids = torch.ones(8, 5).long()
    save_file({"input_ids": 101 * ids, "labels": -ids}, cli.folder / "rows.safetensors")
    np.save(cli.folder / "held.npy", np.arange(102))
    job = tiny_job(
        data=ROWS,
        validation={"data": {"tokens": "held.npy", "sequence_length": 2}},
        compare={"candidates": [{"mesh": {"shard": 2}}, {"model": {"llama": {"hiden_size": 8}}}]},
    )
    error = cli.refusal(job)
    assert error.count("input_ids: sample 0 holds 101, but the model takes 0 to 100\n") == 1
    assert "labels: sample 0 holds -1, but the model takes 0 to 100, or -100\n" in error
    assert "validation.data.tokens: held.npy: sample 50 holds 101" in error
    assert "run candidate-2: " in error


def test_a_nan_is_refused_in_the_first_step_and_warned_of_elsewhere(cli):
    data = {"input": torch.ones(9, 2), "target": torch.ones(9, 1)}
    data["target"][4] = torch.nan
    save_file(data, cli.folder / "rows.safetensors")
    model = {"layers": [{"linear": {"in_features": 2, "out_features": 1}}]}
    job = tiny_job(model=model, loss="mse", data=ROWS, batch_size=5)
    assert "target: sample 4 holds nan, but the model takes finite numbers" in cli.refusal(job)
    warnings = cli("plan", cli.write(job | {"batch_size": 4})).stderr
    assert "target: sample 4 holds nan; unless the model masks" in warnings


def chat_rows(cli):
    words = ["user", "assistant", "end", "ask", "answer", "more"]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "{% for m in messages %}{{ m.role }} {{ m.content }} end {% endfor %}"
    template += "{% if add_generation_prompt %}assistant {% endif %}"
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template)
    with open(cli.folder / "chat.jsonl", "w") as file:
        for length in range(4):
            question = {"role": "user", "content": "ask"}
            answer = {"role": "assistant", "content": "answer" + " more" * length}
            print(json.dumps({"messages": [question, answer]}), file=file)
    path = cli.folder / "rows.safetensors"
    lockstep.write_chat(cli.folder / "chat.jsonl", tokenizer, path, sequence_length=10)
    return load_file(path)


@pytest.mark.parametrize("example", ["int64", "rows_of_the_file"])
def test_a_chat_file_trains_an_exported_model(cli, example):
    rows = chat_rows(cli)
    wide = {name: column.long() for name, column in rows.items()}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY_LLAMA))
    lockstep.export(model, wide if example == "int64" else rows, cli.folder / "model.pt2")
    job = tiny_job(
        model={"exported": "model.pt2"}, data=ROWS, batch_size=4, optimizer={"sgd": {"lr": 0.1}}
    )
    cli.run(job)
    curves = oracle.train(model, wide, job, oracle.optimizer_of(job, model.parameters()))
    oracle.assert_agrees(cli.folder / "out", curves, model)


def test_a_file_with_no_target_gets_a_warning(cli):
    ids = torch.ones(8, 5).long()
    save_file({"input_ids": ids, "labels": -100 * ids}, cli.folder / "rows.safetensors")
    (warning,) = cli.json("plan", cli.write(tiny_job(data=ROWS)))["warnings"]
    assert "labels: all 40 labels that were checked are -100" in warning


def test_one_refusal_names_every_missing_file(cli):
    error = cli.refusal(tiny_job(data={"tensors": "one"}, validation={"data": {"tensors": "two"}}))
    assert "2 errors" in error
    assert "validation.data.tensors" in error
