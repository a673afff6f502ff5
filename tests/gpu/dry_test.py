"""What only the dry GPU can show: its own findings, the faults that it injects, and its counts."""

import re
import subprocess

import padding
import pytest
from harness import BUILT, TINY_LLAMA, tiny_job, wait_for
from safetensors.torch import save_file

full = pytest.mark.full
LLAMA = TINY_LLAMA | {"hidden_size": 32}
JOB = tiny_job(
    model={"llama": LLAMA}, device="cuda", precision="bf16", optimizer={"adamw": {}, "clip_norm": 1}
)


@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        ("none", None),
        ("host_access", "host access to device memory"),
        ("unmatched", "unmatched NCCL call: rank 0's all-reduce"),
        ("sizes", r"misordered NCCL calls: .* of 3[26] bytes .* meets"),
        ("order", "misordered NCCL calls: .* waits behind"),
        ("two_communicators", "hang with one NCCL kernel at a time"),
        (
            "early_read",
            "race on a transfer's buffer: a kernel reads 32 bytes while a transfer writes",
        ),
        (
            "early_write",
            "race on a transfer's buffer: a kernel writes 32 bytes while a transfer reads",
        ),
    ],
)
def test_each_detector_finds_its_planted_fault(cli, fault, finding):
    env = cli.env | ({"DRY_GPU_PATIENCE": "3"} if fault == "unmatched" else {})
    command = [BUILT / "tests/dry_gpu/planted", fault]
    ranks = [subprocess.Popen([*command, rank, cli.folder / "meeting"], env=env) for rank in "01"]
    cli.started += ranks
    wait_for(lambda: cli.dry.findings() or all(rank.poll() == 0 for rank in ranks))
    cli.stop()
    if finding:
        assert re.match(finding, cli.dry.findings()[0])
        (cli.dry.folder / "findings").unlink()


def on_two_hosts(cli, fault, code=0, **changes):
    """Runs a job on two hosts, with a fault that strikes the second in step 4."""
    cli.env |= {"DRY_GPU_FAULT": fault, "DRY_GPU_FAULT_STEP": "4", "DRY_GPU_FAULT_HOST": "host-1"}
    cli.start_hosts(2)
    job = JOB | {"steps": 6, "mesh": {"shard": 2}, "checkpoint": {"every": 2}} | changes
    return cli.json("run", cli.write(job), code=code)


@pytest.mark.parametrize("fault", ["ecc", "idle_ecc"])
def test_a_run_restarts_after_an_ecc_error(cli, fault):
    done = on_two_hosts(cli, fault)
    assert done["runs"][0]["attempts"] == 2
    (failure,) = cli.events(done["id"], "ATTEMPT_FAILED")
    assert "on worker host-1" in failure
    assert "uncorrectable ECC error" in failure


@full
def test_a_failed_assertion_in_a_kernel_is_not_tried_again(cli):
    done = on_two_hosts(cli, "assert", code=3)
    assert done["runs"][0]["attempts"] == 1
    assert "device-side assert triggered" in done["error"]


def test_a_gpu_that_hangs_is_named(cli):
    done = on_two_hosts(cli, "hang", step_timeout="8s")
    (failure,) = cli.events(done["id"], "ATTEMPT_FAILED")
    assert re.search(
        r"on worker host-1 has a GPU that hung in step 4 .* wait.* all-gather", failure
    )


@full
def test_the_split_of_a_step_is_timed_on_the_device(cli):
    cli.env["DRY_GPU_FAULT"] = "slow"
    split = cli.train(JOB | {"steps": 4})["runs"][0]["step_split"]
    assert split["compute"] >= 0.99 > split["waiting"]


@full
def test_a_convolution_that_would_take_another_algorithm_fails(cli):
    cli.env |= {"DRY_GPU_MIB": "1024", "DRY_GPU_WORKSPACE_MIB": "2048"}
    job = JOB | {
        "model": {"layers": [{"conv2d": {"in_channels": 2, "out_channels": 2, "kernel_size": 3}}]},
        "data": {"synthetic": {"samples": 7, "shape": [2, 8, 8]}},
        "loss": "mse",
    }
    assert "workspace of a convolution" in cli.train(job, code=3)["error"]


@pytest.mark.parametrize(
    ("kind", "kernel"),
    [
        pytest.param("ones", "flash", marks=full),
        pytest.param("right", "flash", marks=full),
        pytest.param("left", "flash", marks=full),
        ("padded_documents", "flash"),
        pytest.param("holes", "efficient", marks=full),
    ],
)
def test_lengths_reach_the_flash_kernel_and_the_host_waits_once(cli, kind, kernel):
    save_file(padding.rows_of(kind), cli.folder / "rows.safetensors")
    cli.train(JOB | {"data": {"tensors": "rows.safetensors"}})
    (step,) = cli.dry.counts(2)
    kernels = {name for name in step["operators"] if "attention" in name}
    assert kernels == {f"aten::_{kernel}_attention_{way}" for way in ("forward", "backward")}
    assert step["waits"] == 1


@full
def test_stages_are_connected_before_the_first_step(cli):
    cli.train(JOB | {"mesh": {"pipeline": 3}, "cut": {"data": 4}})
    assert [rank["new_connections"] for rank in cli.dry.counts(1)] == [0, 0, 0]
    assert [rank["waits"] for rank in cli.dry.counts(2)] == [1, 1, 1]


@full
def test_a_comparison_of_tensor_slices_adds_a_few_launches(cli):
    job = JOB | {"mesh": {"tensor": 2}}
    cli.train(job)
    plain = cli.dry.counts(2)[0]["launches"]
    cli.dry.forget()
    cli.train(job | {"compare": {"reference": {"mesh": job["mesh"]}, "candidates": [{}]}})
    assert plain < cli.dry.counts(2)[0]["launches"] <= 1.2 * plain


@full
def test_ordered_sums_send_no_more_between_hosts_than_a_ring(cli):
    cli.start_hosts(2, slots=4)
    sent = []
    for reduction in ("ordered", "native"):
        cli.dry.forget()
        cli.train(JOB | {"batch_size": 8, "mesh": {"shard": 8}, "reduction": reduction})
        sent.append(sum(rank["bytes_between_hosts"] for rank in cli.dry.counts(2)))
    assert 0 < sent[0] <= sent[1]


@full
def test_the_last_step_fits_wherever_the_pool_of_the_cuda_graph_does(cli):
    job = JOB | {"model": {"llama": LLAMA | {"vocab_size": 50_000}}, "batch_size": 1024}
    job |= {"steps": 5, "cuda_graphs": True}
    (rank,) = cli.json("plan", cli.write(job))["runs"][0]["ranks"]
    assert int(rank["graph_pool_bytes"]) > 0.9 * int(rank["peak_tensor_bytes"])
    cli.env["DRY_GPU_MIB"] = str(int(1.75 * int(rank["peak_tensor_bytes"])) >> 20)
    assert cli.train(job)["state"] == "SUCCEEDED"


def test_the_numerics_identity_has_all_that_decides_a_bit(cli):
    cli.env["CUBLASLT_WORKSPACE_SIZE"] = "7"
    cli.start_hosts(1)
    assert re.search(
        r"cuBLAS 13\.\d+\.\d+, cuDNN 9\d{4}, NVRTC 13\.\d, CUBLASLT_WORKSPACE_SIZE=7, "
        r"Dry GPU with 132 SMs, on \w+ ",
        cli("workers", "--json").stdout,
    )
