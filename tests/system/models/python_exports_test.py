"""The Python client exports the same files as the command line."""

import json
import subprocess
import sys

import lockstep
import pytest
import torch
from both_clients import export_from_python, export_twice, files_of
from harness import TINY_LLAMA, flip_bit, tiny_job
from model_folders import folder_job, save_model
from safetensors.torch import save_file
from small_models import save_tokenizer

pytestmark = pytest.mark.usefixtures("shared_cluster", "stubs")


def train(cli, job):
    return cli.json("run", cli.write(job))["id"]


def test_stripes_numbered_files_and_overridden_companions(cli):
    ids = {"bos_token_id": 2, "eos_token_id": 3, "max_position_embeddings": 16}
    save_model(cli, settings=TINY_LLAMA | ids)
    tokenizer = save_tokenizer(cli.folder / "model")
    tokenizer.chat_template = {"default": "{{ 'é' }}", "tool_use": "{{ 2 }}"}
    tokenizer.save_pretrained(cli.folder / "model")
    (cli.folder / "model/LICENSE").write_text("free")
    changes = {"bos_token_id": None, "eos_token_id": [7, 3], "pad_token_id": 0, "use_cache": False}
    model = {"hugging_face": "model", "config": changes | {"max_position_embeddings": 64}}
    job = folder_job(model=model, steps=2, mesh={"tensor": 2, "shard": 2}, checkpoint={"every": 1})
    job_id = train(cli, job)

    (warning,) = export_twice(cli, job_id, "whole")
    assert "eos_token_id is 7, an ordinary token" in warning
    assert "additional_chat_templates/tool_use.jinja" in files_of(cli.folder / "whole")
    export_twice(cli, job_id, "split", max_shard_size=9000, step=1)
    export_twice(cli, job_id, "split", max_shard_size=9000, dtype="bf16", exclude=["*.1.*", "lm*"])
    assert len(list(cli.folder.glob("split/model-*"))) == 2

    assert "now end in .stale" in export_twice(cli, train(cli, tiny_job(steps=1)), "whole")[0]
    with pytest.raises(ValueError, match=r"another form \(model.safetensors.index.json\)"):
        export_from_python(cli, job_id, "split")
    for options, cause in [
        ({"dtype": "int8"}, "give one of bf16, fp16, fp32, fp64"),
        ({"max_shard_size": "5GB"}, "a positive number of bytes"),
        ({"exclude": ["head.*"]}, "matches no tensor"),
        ({"merge": True}, "needs a job with model.lora"),
        ({"run": "other"}, "has no run other"),
    ]:
        with pytest.raises(ValueError, match=cause):
            export_from_python(cli, job_id, "refused", **options)
    assert not (cli.folder / "refused").exists()


class Awkward(torch.nn.Module):
    """Has a tied weight, and buffers of every kind of value."""

    def __init__(self, dtype):
        super().__init__()
        self.first, self.second = torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)
        self.second.weight = self.first.weight
        # Every 16-bit float, the points halfway between them, and the nearest values on both sides.
        bits = torch.arange(-(2**15), 2**15).short()
        points = torch.cat([bits.view(torch.float16).double(), bits.view(torch.bfloat16).double()])
        points = torch.cat([points, (points[1:] + points[:-1]) / 2]).to(dtype)
        values = torch.cat([points, points.nextafter(points * 2), points.nextafter(points * 0)])
        self.register_buffer("values", values[(values.abs() < 65520) | ~values.isfinite()])
        self.register_buffer("large", torch.tensor([1.0, -65520.0]))
        self.register_buffer("count", torch.tensor(2**40 + 1))
        self.register_buffer("flags", torch.tensor([True, False, True]))
        self.register_buffer("empty", torch.zeros(0, 2))

    def forward(self, x):
        return self.second(self.first(x)).square().mean()


@pytest.mark.parametrize(("precision", "dtype"), [("fp32", torch.float32), ("fp64", torch.float64)])
def test_an_archive_in_every_dtype(cli, precision, dtype):
    data = {"x": torch.randn(7, 3)}
    lockstep.export(Awkward(dtype), data, cli.folder / "model.pt2")
    save_file(data, cli.folder / "rows.safetensors")
    job = tiny_job(model={"exported": "model.pt2"}, data={"tensors": "rows.safetensors"}, steps=1)
    job_id = train(cli, job | {"precision": precision})
    for flag in ("bf16", "fp16", "fp32", "fp64"):
        export_twice(cli, job_id, flag, dtype=flag, exclude=["large"])

    before = files_of(cli.folder / "bf16")
    with pytest.raises(ValueError, match=r"finite values infinite.*\n  large holds -65520$"):
        export_from_python(cli, job_id, "bf16", dtype="fp16")
    assert files_of(cli.folder / "bf16") == before


def test_a_damaged_shard_leaves_the_earlier_export(cli):
    cli.start_coordinator()
    cli.start_worker("own", 1)
    job_id = train(cli, tiny_job(steps=1))
    export_twice(cli, job_id, "out")
    before = files_of(cli.folder / "out")
    (cli.folder / "out/.partial-of-a-killed-export").write_text("half")
    shards = list(cli.folder.glob("coordinator/shards/*/*"))
    for damage in (
        lambda path: flip_bit(path, path.stat().st_size - 1),
        lambda path: path.unlink(),
    ):
        for shard in shards:
            damage(shard)
        with pytest.raises(OSError, match="the checkpoint of step 1 is damaged"):
            export_from_python(cli, job_id, "out", dtype="bf16")
        assert files_of(cli.folder / "out") == before


EXPORT_AND_MEASURE = """
import json, sys, tracemalloc, lockstep
client = lockstep.Client()
client.export(sys.argv[1], "first")
tracemalloc.start()
client.export(sys.argv[1], "second", dtype="bf16")
print(json.dumps([tracemalloc.get_traced_memory()[1], "torch" in sys.modules]))
"""


def test_an_export_needs_neither_pytorch_nor_the_memory_for_a_tensor(cli, stubs):
    model = {"llama": TINY_LLAMA | {"vocab_size": 1 << 18}}
    job_id = train(cli, tiny_job(model=model, steps=1, batch_size=1, optimizer={"sgd": {"lr": 1}}))
    command = [sys.executable, "-c", EXPORT_AND_MEASURE, job_id]
    printed = subprocess.check_output(command, cwd=cli.folder, env=cli.env | {"PYTHONPATH": stubs})
    peak, has_torch = json.loads(printed)
    # The embedding alone has 24 MiB.
    assert peak < 8 << 20
    assert not has_torch
