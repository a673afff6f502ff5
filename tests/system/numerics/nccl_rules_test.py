"""Through a backend with NCCL's rules, and over several workers, meshes give their usual bits."""

import padding
import pytest
from fork_server import with_forked_ranks
from harness import BUILT, TINY_LLAMA, tiny_job
from safetensors.torch import save_file

pytestmark = pytest.mark.usefixtures("forked_ranks")

LLAMA = TINY_LLAMA | {"attention_dropout": 0.1, "tie_word_embeddings": True}
LANGUAGE = tiny_job(
    model={"llama": LLAMA},
    data={"tensors": "rows.safetensors"},
    validation={"data": {"tensors": "rows.safetensors"}},
    batch_size=9,
    cut={"data": 7, "tensor": 2},
    optimizer={"adamw": {}, "clip_norm": 0.1},
    audit={"every": 2},
)
CONVOLUTION = {"in_channels": 2, "out_channels": 2, "kernel_size": 3, "padding": 1}
VOLUME = tiny_job(
    model={
        "layers": [
            {"conv2d": CONVOLUTION},
            {"batch_norm": {"num_features": 2}},
            "tanh",
            {"conv2d": CONVOLUTION},
        ]
    },
    data={"synthetic": {"samples": 7, "shape": [2, 13, 5]}},
    loss="mse",
    cut={"data": 3, "spatial": 5},
)


def fingerprints(cli, job, candidates):
    runs = cli.json("run", cli.write(job | {"compare": {"candidates": candidates}}))["runs"]
    return {run["fingerprint"] for run in runs}


@pytest.mark.parametrize(
    ("job", "candidates"),
    [
        pytest.param(
            LANGUAGE,
            [
                {"mesh": {"shard": 5}},
                {"mesh": {"replicate": 3, "shard": 2}, "sharding": "optimizer"},
                {"mesh": {"pipeline": 3, "tensor": 2}},
                {"mesh": {"pipeline": 2, "replicate": 3}, "recompute": True},
            ],
            id="language",
        ),
        pytest.param(
            VOLUME, [{"mesh": {"spatial": 5}}, {"mesh": {"shard": 3, "spatial": 2}}], id="volume"
        ),
    ],
)
def test_meshes_over_two_hosts_give_the_bits_of_one_usual_rank(cli, job, candidates):
    save_file(padding.rows_of("padded_documents"), cli.folder / "rows.safetensors")
    usual = cli.json("run", cli.write(job))["runs"][0]["fingerprint"]
    cli.programs = with_forked_ranks(BUILT / "tests/nccl_rules/dist/bin")
    cli.start_coordinator()
    cli.start_worker("four", 4)
    cli.start_worker("two", 2)
    assert fingerprints(cli, job, candidates) == {usual}
