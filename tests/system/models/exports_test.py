"""The three kinds of export, and loading each onto another mesh."""

import lockstep
import pytest
import torch
import vision_oracle as stock
from harness import SMALL_REGNET, TINY_LLAMA, assert_same_exports, sweep, tiny_job
from safetensors.torch import load_file, save_file
from torch.nn import functional

pytestmark = pytest.mark.usefixtures("shared_cluster")

KINDS = ("consolidated", "sliced", "sharded")
HEAD = {"widths": [32, 16], "prototypes": [30]}


def from_each_kind(cli, done, job, *options, **weights):
    """Exports `done` in each kind, and returns a comparison in which `job` loads each and learns
    nothing."""
    for kind in KINDS:
        cli("export", done["id"], kind, "--format", kind, *options)
    runs = [
        {"model": job["model"] | {"weights": {"from": kind} | weights}, "mesh": {"shard": ranks}}
        for kind, ranks in zip(KINDS, (1, 2, 3), strict=True)
    ]
    return job | {
        "steps": 1,
        "optimizer": {"sgd": {"lr": 0}},
        "compare": {"reference": runs[0], "candidates": runs[1:]},
    }


# An exported torchvision model is trained, and the built-in one loads it.
@pytest.mark.parametrize("with_heads", sweep([True, False], quick=[False]))
def test_each_kind_gives_the_trained_trunk(cli, with_heads):
    torch.manual_seed(0)
    model = stock.network(lambda width: stock.mlp(width, **HEAD))
    data = {"x": torch.randn(6, 3, 96, 96), "y": torch.randn(6)}

    def loss(model, x, y):
        z = functional.normalize(model.head.layers(model(x)))
        return functional.mse_loss(z.sum(1), y) + functional.mse_loss(
            model.head.prototypes[0](z).sum(1), y
        )

    lockstep.export(model, data, cli.folder / "model.pt2", loss=loss)
    save_file(data, cli.folder / "rows.safetensors")
    done = cli.run(
        tiny_job(
            model={"exported": "model.pt2"},
            data=stock.ROWS,
            steps=5,
            batch_size=6,
            optimizer={"sgd": {"lr": 1e-4}},
            mesh={"shard": 2},
        )
    )
    trained = load_file(cli.folder / "out/model.safetensors")

    new = {"regnet": SMALL_REGNET, "head": {"swav": HEAD | {"normalize_prototypes": False}}}
    job = tiny_job(
        model=new,
        data={"synthetic": {"samples": 9}, "crops": [{"size": 16, "count": 2}]},
        loss="swav",
    )
    options = [] if with_heads else ["--exclude", "head.*"]
    if not with_heads:
        assert "lacks head.layers.0.weight" in cli.refusal(from_each_kind(cli, done, job, *options))
    assert_same_exports(
        cli, cli.run(from_each_kind(cli, done, job, *options, allow_missing=options[1:]))
    )
    assert len(list((cli.folder / "sliced").glob("*.safetensors"))) == len(
        load_file(cli.folder / "consolidated/model.safetensors")
    )
    assert (
        any(b"head." in file.read_bytes() for file in (cli.folder / "sharded").iterdir())
        == with_heads
    )

    loaded = load_file(cli.folder / "out/candidate-2/model.safetensors")
    probe = torch.randn(1, 3, 96, 96)
    outputs = []
    for state in (trained, loaded):
        model.load_state_dict(state)
        outputs.append(model(probe).detach())
    assert torch.equal(*outputs)
    assert (
        torch.equal(trained["head.prototypes.0.weight"], loaded["head.prototypes.0.weight"])
        == with_heads
    )


def test_shards_of_tensor_slices_load_under_another_cut(cli):
    job = tiny_job(model={"llama": TINY_LLAMA | {"tie_word_embeddings": True}})
    done = cli.run(job | {"mesh": {"tensor": 2, "shard": 2}})
    loading = from_each_kind(cli, done, job)
    assert_same_exports(cli, cli.run(loading))
    assert (cli.folder / "out/candidate-2/model.safetensors").read_bytes() == (
        cli.folder / "out/model.safetensors"
    ).read_bytes()

    (cli.folder / "sharded/shard-00001.safetensors").unlink()
    assert "sharded/shard-00001.safetensors is missing" in cli.refusal(loading)
    manifest = cli.folder / "sharded/checkpoint.json"
    manifest.write_text(manifest.read_text().replace('"format_version": 1', '"format_version": 3'))
    assert "upgrade Lockstep" in cli.refusal(loading)


def test_an_export_removes_no_file_of_the_users(cli):
    (cli.folder / "out").mkdir()
    (notes := cli.folder / "out/checkpoint.json").write_text("{}")
    done = cli.run(job := tiny_job())
    assert notes.read_text() == "{}"
    cli("plan", cli.write(job | {"model": job["model"] | {"weights": {"from": "out"}}}))
    for kind in ("sliced", "sharded"):
        assert "another form" in cli("export", done["id"], "out", "--format", kind, code=2).stderr
        cli("export", done["id"], kind, "--format", kind)
        assert (cli.folder / kind / "config.json").exists()
        assert "another form" in cli("export", done["id"], kind, code=2).stderr
