"""RegNets, self-supervised losses, LARC and batch norm: PyTorch's maths, and one result."""

import itertools

import lockstep
import oracle
import pytest
import torch
import vision_oracle as stock
import yaml
from harness import ROOT, SMALL_REGNET, assert_same_exports, on_meshes, read_metrics, tiny_job
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional
from torchvision.models import regnet
from vision_oracle import ROWS, START

pytestmark = pytest.mark.usefixtures("shared_cluster")

SGD = {"sgd": {"lr": 0.02, "momentum": 0.9}}
EXACT = {"precision": "fp64", "batch_norm": {"sync": True}, "cut": {"data": 3}, "optimizer": SGD}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def assert_matches(cli, job, model, data, loss, optimizer=None, **hooks):
    stock.save_start(cli, model.double(), data)
    assert_same_exports(cli, cli.run(job))
    optimizer = optimizer or oracle.optimizer_of(job, model.parameters())
    curves = oracle.train(model, data, job, optimizer, loss, **hooks)
    oracle.assert_agrees(cli.folder / "out/candidate-1", curves, model, 1e-7)


def classify(model, input, target):
    return functional.cross_entropy(model.head(model(input)), target)


def test_a_regnet_matches_torchvision(cli):
    model = stock.network(lambda width: nn.Linear(width, 5))
    data = {"input": torch.randn(9, 3, 32, 20).double(), "target": torch.randint(5, (9,))}
    spec = {"regnet": SMALL_REGNET, "head": {"classifier": {"classes": 5}}} | START
    job = tiny_job(
        model=spec,
        data=ROWS,
        loss="cross_entropy",
        validation={"data": {"tensors": "rows.safetensors"}},
        **EXACT,
    )
    assert_matches(cli, on_meshes(job, {"pipeline": 2, "shard": 2}), model, data, classify)
    assert read_metrics(cli.folder / "out/reference")["val_loss"][-1] == pytest.approx(
        classify(model.eval(), **data).item(), rel=1e-7
    )


@pytest.mark.parametrize(
    ("preset", "trunk", "width"), [("y_16gf", 80_565_140, 3024), ("y_400mf", 3_903_144, 440)]
)
def test_the_presets_have_their_sizes(cli, preset, trunk, width):
    model = {"regnet": {"preset": preset}, "head": {"classifier": {"classes": 1}}}
    job = tiny_job(
        model=model, data={"synthetic": {"samples": 7, "shape": [3, 64, 64]}}, loss="mse"
    )
    assert int(cli.json("plan", cli.write(job))["runs"][0]["parameters"]) == trunk + width + 1


# In the last case, each of the two ranks has the embeddings of a single sample's two crops.
@pytest.mark.parametrize(
    ("loss", "rows", "micro_batches"),
    [("simclr", 7, 3), ("barlow_twins", 7, 3), ("barlow_twins", 2, 2)],
)
def test_losses_over_all_gathered_embeddings_give_the_one_device_gradient(
    cli, loss, rows, micro_batches
):
    head = {"widths": [12, 128]}
    model = stock.network(lambda width: stock.mlp(width, **head))
    job = tiny_job(
        model={"regnet": SMALL_REGNET, "head": {"mlp": head}} | START,
        data=ROWS | {"crops": [{"size": 24, "count": 2}]},
        loss=loss,
        batch_size=rows,
        steps=2,
        **EXACT | {"cut": {"data": micro_batches}},
    )
    data = {"crops0": torch.randn(9, 2, 3, 24, 24).double()}
    assert_matches(cli, on_meshes(job, {"shard": 2}), model, data, getattr(stock, loss))


def test_swav_with_all_its_parts_matches_pytorch(cli):
    head = {"widths": [12, 6], "batch_norm": True, "prototypes": [50, 7]}
    model = stock.network(lambda width: stock.mlp(width, **head)).double()
    data = {
        "crops0": torch.randn(9, 2, 3, 20, 20).double(),
        "crops1": torch.randn(9, 3, 3, 12, 12).double(),
    }
    swav = {"hard_steps": 1, "queue_length": 15, "queue_start": 2}
    optimizer = {
        "sgd": {"lr": 0.5, "momentum": 0.9, "weight_decay": 1e-3},
        "larc": {"trust_coefficient": 0.01},
        "groups": [{"match": ["head.prototypes.*"], "frozen_steps": 2}],
    }
    job = tiny_job(
        model={"regnet": SMALL_REGNET, "head": {"swav": head}} | START,
        data=ROWS | {"crops": [{"size": 20, "count": 2}, {"size": 12, "count": 3}]},
        loss={"swav": swav},
        steps=5,
        recompute=True,
        **EXACT | {"optimizer": optimizer},
    )
    stock.save_start(cli, model, data)
    queue = stock.whole_state(cli, cli.run(job | {"steps": 1}))["loss.queue"]
    assert queue.shape == (14 // 3, 2, 6)
    assert 0.9 * 0.5**0.5 < queue.abs().max() < 0.5**0.5

    @torch.no_grad()
    def normalise(step):
        for layer in model.head.prototypes:
            layer.weight.copy_(functional.normalize(layer.weight))

    job = on_meshes(job, {"shard": 2}, {"pipeline": 2, "replicate": 2})
    assert "all forwards run before the backwards" in cli("plan", cli.write(job)).stdout
    assert_matches(
        cli,
        job,
        model,
        data,
        stock.Swav(swav, [queue] * 3),
        stock.Larc(model.parameters(), job),
        before=lambda step: model.head.prototypes.requires_grad_(step > 2),
        after=normalise,
    )


def ddp_against(job, *changes):
    candidates = [{"mesh": {"shard": 2}} | change for change in changes]
    return job | {"compare": {"reference": {"mesh": {"replicate": 2}}, "candidates": candidates}}


def swav_job(trunk, widths, prototypes, crops, **changes):
    head = {"widths": widths, "prototypes": [prototypes], "normalize_prototypes": False}
    optimizer = {
        "sgd": {"lr": 0.1, "momentum": 0.9, "weight_decay": 1e-6},
        "groups": [{"match": ["head.prototypes.*"], "frozen_steps": 3}],
    }
    usual = {
        "data": ROWS | {"crops": crops},
        "loss": {"swav": {"epsilon": 0.03}},
        "batch_size": 2,
        "steps": 5,
        "seed": 2,
    }
    return tiny_job(
        model={"regnet": trunk, "head": {"swav": head}}, optimizer=optimizer, **usual | changes
    )


# DDP, FSDP and FSDP with recomputation give the same bits. The long form has the 16GF trunk.
@pytest.mark.parametrize("larc", [False, True])
@pytest.mark.parametrize(
    ("trunk", "widths", "prototypes", "size"),
    [
        (SMALL_REGNET, [32, 16], 30, 32),
        pytest.param({"preset": "y_16gf"}, [3024, 128], 3000, 224, marks=pytest.mark.full),
    ],
)
def test_swav_under_ddp_and_fsdp(cli, larc, trunk, widths, prototypes, size):
    save_file({"crops0": torch.randn(1, 8, 3, size, size)}, cli.folder / "rows.safetensors")
    job = swav_job(trunk, widths, prototypes, [{"size": size, "count": 8}])
    if larc:
        job["optimizer"]["larc"] = {}
    done = cli.run(ddp_against(job, *([{"bucket_size": 0}] if larc else [{}, {"recompute": True}])))
    assert_same_exports(cli, done)
    print(
        read_metrics(cli.folder / "out/reference")["loss"],
        [(run["median_step_seconds"], int(run["peak_memory_bytes"]) >> 20) for run in done["runs"]],
    )
    if not larc:
        kept, recomputed = (
            cli.json("memory", done["id"], "--run", name)["records"]
            for name in ("candidate-1", "candidate-2")
        )
        at_loss = [
            next(int(record["allocated_bytes"]) for record in records if record["name"] == "loss")
            for records in (kept, recomputed)
        ]
        assert at_loss[1] < 0.8 * at_loss[0]


def test_swav_with_two_crop_sizes_and_dropout(cli):
    crops = [{"size": 24, "count": 2}, {"size": 16, "count": 3}]
    job = swav_job(
        SMALL_REGNET,
        [32, 16],
        30,
        crops,
        data={"synthetic": {"samples": 20}, "crops": crops},
        batch_size=4,
    )
    job["model"]["head"]["swav"]["dropout"] = 0.3
    assert_same_exports(cli, cli.run(ddp_against(job, {}, {"recompute": True})))
    assert (
        load_file(cli.folder / "out/candidate-2/model.safetensors")["stem.1.num_batches_tracked"]
        == 2 * 5
    )


def test_neighbouring_crops_of_one_size_are_one_batch(cli):
    both = torch.randn(4, 2, 3, 16, 16)
    prints = set()
    for groups in ([both], both.split(1, 1)):
        save_file(
            {f"crops{i}": group.contiguous() for i, group in enumerate(groups)},
            cli.folder / "rows.safetensors",
        )
        job = swav_job(
            SMALL_REGNET, [8], 5, [{"size": 16, "count": group.shape[1]} for group in groups]
        )
        prints.add(cli.run(job)["runs"][0]["fingerprint"])
    assert len(prints) == 1


def test_a_start_past_the_last_step_is_a_warning(cli):
    job = SWAV | {"loss": {"swav": {"queue_length": 4, "queue_start": 5}}}
    assert "the queue is never used" in cli("plan", cli.write(job)).stderr
    job = tiny_job(validation={"data": {"tokens": "tokens.npy"}, "every": 4})
    assert "no validation runs" in cli("plan", cli.write(job)).stderr


# LARC takes the norms of whole tensors under DDP, and adds up those of shards under FSDP.
@pytest.mark.parametrize(("ranks", "clip"), [(1, False), (2, False), (2, True)])
def test_larc_with_sharded_norms(cli, ranks, clip):
    model = nn.Sequential(nn.Linear(129, 128), nn.ReLU(), nn.Linear(128, 10))
    data = {"x": torch.randn(128 * ranks, 129), "y": torch.randn(128 * ranks)}

    def loss(model, x, y):
        return functional.mse_loss(model(x).sum(1), y)

    lockstep.export(model, data, cli.folder / "model.pt2", loss=loss)
    save_file(data, cli.folder / "rows.safetensors")
    optimizer = {
        "sgd": {"lr": 0.01, "momentum": 0.9, "weight_decay": 1e-4},
        "larc": {"trust_coefficient": 0.01, "clip": clip},
    } | ({"clip_norm": 1.0} if clip else {})
    compare = {
        "reference": {"mesh": {"replicate": ranks}},
        "candidates": [{"mesh": {"shard": ranks}, "bucket_size": 0}],
    }
    job = tiny_job(
        model={"exported": "model.pt2"},
        data=ROWS,
        steps=10,
        batch_size=128 * ranks,
        optimizer=optimizer,
        compare=compare,
    )
    assert_same_exports(cli, cli.run(job))
    curves = oracle.train(model, data, job, stock.Larc(model.parameters(), job), loss)
    oracle.assert_agrees(cli.folder / "out/candidate-1", curves, model, 1e-4)


def norm_job(cli, model, data, **changes):
    lockstep.export(model, data, cli.folder / "model.pt2", loss=against_target)
    save_file(data, cli.folder / "rows.safetensors")
    return tiny_job(
        model={"exported": "model.pt2"},
        data=ROWS,
        batch_size=len(data["x"]),
        optimizer=SGD,
        **changes,
    )


def against_target(model, x, y):
    return functional.mse_loss(model(x), y)


# Micro-batch i is filled with i. The third case has groups of 4, 4 and 1 micro-batches, and in the
# fourth the buffers of the first are broadcast before the second step.
@pytest.mark.parametrize(
    ("micro_batches", "changes", "means"),
    [
        (2, {"batch_norm": {"sync": True, "group_size": 1}}, [0, 0.1]),
        (2, {"batch_norm": {"sync": True, "group_size": 2}}, [0.05, 0.05]),
        (9, {"batch_norm": {"sync": True, "group_size": 4}}, [0.15] * 4 + [0.55] * 4 + [0.8]),
        (3, {"broadcast_buffers": True, "steps": 2}, [0, 0.1, 0.2]),
    ],
)
def test_running_means_follow_their_groups(cli, micro_batches, changes, means):
    x = torch.arange(float(micro_batches)).repeat_interleave(5 * 8 * 4 * 4).view(-1, 8, 4, 4)
    job = norm_job(
        cli,
        nn.BatchNorm2d(8),
        {"x": x, "y": x + 1},
        **{"steps": 1, "mesh": {"shard": 2}, "cut": {"data": micro_batches}} | changes,
    )
    state = stock.whole_state(cli, cli.run(job))
    for index, mean in enumerate(means):
        torch.testing.assert_close(
            state["running_mean" + (f"@tile{index}" if index else "")],
            torch.full((8,), float(mean)),
            rtol=1e-5,
            atol=1e-8,
        )


# The batch of 5 makes two micro-batches, and the images of 9 rows make two slabs.
def test_sync_batch_norm_of_unequal_micro_batches_is_that_of_the_whole_batch(cli):
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1),
        nn.BatchNorm2d(4, momentum=0.3),
        nn.ReLU(inplace=True),
        nn.Conv2d(4, 2, 1),
        nn.BatchNorm2d(2, affine=False),
    ).double()
    data = {"x": torch.randn(5, 2, 9, 4).double() + 3, "y": torch.randn(5, 2, 9, 4).double()}
    job = norm_job(
        cli,
        model,
        data,
        precision="fp64",
        batch_norm={"sync": True},
        cut={"data": 2, "spatial": 2},
        recompute=True,
    )
    assert_matches(cli, on_meshes(job, {"replicate": 2, "spatial": 2}), model, data, against_target)


def tiny_example(precision, norm):
    return yaml.safe_load((ROOT / f"examples/tiny-{precision}-{norm}.yaml").read_text()) | {
        "device": "cpu"
    }


def assert_same_state_on_both_ranks(cli, done, is_synchronised):
    """Verdicts and exports take the buffers of the first micro-batch, so this reads checkpoints,
    which also have those that the second rank holds."""
    ddp, *others = (stock.whole_state(cli, done, run) for run in range(len(done["runs"])))
    for fsdp in others:
        torch.testing.assert_close(fsdp, ddp, rtol=0, atol=0)
    copies = [name for name in ddp if name.endswith("@tile1")]
    assert len(copies) == 3 * sum(name.endswith("running_mean") for name in ddp) > 0
    are_equal = [torch.equal(ddp[name], ddp[name.removesuffix("@tile1")]) for name in copies]
    assert all(are_equal) == is_synchronised


# A bucket size of 0 is what other FSDPs call not flattening, and a gather group of batch norms is
# what they call wrapping those.
WRAPPED = {"gather_groups": ["stem.1", "*.proj.1", "*.f.?.1"]}
LAYOUTS = [{}, WRAPPED, {"bucket_size": 0}, WRAPPED | {"bucket_size": 0}]


@pytest.mark.parametrize(
    ("biases", "layouts"),
    [
        ((False, False), LAYOUTS[-1:]),
        *(
            pytest.param(pair, LAYOUTS, marks=pytest.mark.full)
            for pair in itertools.product((False, True), repeat=2)
        ),
    ],
)
def test_the_tiny_regnet_under_ddp_and_fsdp(cli, biases, layouts):
    save_file({"input": torch.rand(20, 2, 2, 2)}, cli.folder / "rows.safetensors")
    norms = {}
    for precision, norm in itertools.product(("fp32", "fp16"), ("plain", "sync")):
        job = tiny_example(precision, norm) | {"data": ROWS}
        job["model"]["regnet"] |= dict(zip(("conv_bias", "linear_bias"), biases, strict=True))
        done = cli.run(ddp_against(job, *layouts))
        assert_same_exports(cli, done)
        assert_same_state_on_both_ranks(cli, done, is_synchronised=norm == "sync")
        state = load_file(cli.folder / "out/reference/model.safetensors")
        assert {tensor.dtype for tensor in state.values()} == {torch.float32, torch.int64}
        assert read_metrics(cli.folder / "out/reference")["skipped"].count(0) >= 5
        norms[precision, norm] = sum(tensor.double().norm().item() for tensor in state.values())
    assert len(set(norms.values())) == 4
    assert (
        int(cli.json("plan", "job.yaml")["runs"][0]["parameters"])
        == 1096 + 4 * biases[0] + 24 * biases[1]
    )


@pytest.mark.full
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("norm", ["plain", "sync"])
def test_the_tiny_examples(cli, precision, norm):
    assert_same_exports(cli, cli.run(tiny_example(precision, norm)))


def test_the_tiny_regnet_matches_pytorch(cli):
    model = nn.Module()
    model.stem = regnet.SimpleStemIN(2, 4, nn.BatchNorm2d, nn.ReLU)
    stage = regnet.AnyStage(
        4, 8, 2, 1, regnet.ResBottleneckBlock, nn.BatchNorm2d, nn.ReLU, 4, 1.0, 0.5, 1
    )
    model.trunk_output = nn.ModuleDict({"block1": stage})
    stage[0].f.se.forward = stage[0].f.se._scale
    stage[0].f.se.fc1.bias = stage[0].f.se.fc2.bias = None
    model.head = nn.Sequential(
        nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 8), nn.Linear(8, 15, bias=False)
    )

    def loss(model, input):
        logits = model.head(stage(model.stem(input)).view(2, 16))
        return functional.cross_entropy(logits, torch.zeros(2, dtype=torch.long))

    job = tiny_example("fp32", "sync") | {"precision": "fp64", "data": ROWS, "steps": 3}
    job["model"] = {"regnet": {"preset": "tiny", "linear_bias": True}} | START
    assert_matches(
        cli, ddp_against(job, {}), model, {"input": torch.rand(12, 2, 2, 2).double()}, loss
    )


CROPS = [{"size": 16, "count": 2}]
SWAV = swav_job(SMALL_REGNET, [8], 5, CROPS, data={"synthetic": {"samples": 9}, "crops": CROPS})


@pytest.mark.parametrize(
    ("job", "named"),
    [
        (SWAV | {"loss": "simclr"}, "loss.swav and model.head.swav need each other"),
        (
            SWAV | {"loss": {"swav": {"assignment_crops": [2]}}},
            "assignment_crops is 2; it must be from 0 to 1",
        ),
        (SWAV | {"loss": {"swav": {"queue_length": 1}}}, "queue_length is 1"),
        (SWAV | {"data": {"synthetic": {"samples": 9}}}, "data.crops is missing"),
        (SWAV | {"optimizer": {"adamw": {}, "larc": {}}}, "works only with optimizer.sgd"),
        (SWAV | {"batch_norm": {"group_size": 2}}, "no effect without `sync: true`"),
        (SWAV | {"gather_groups": ["stern"]}, "stern matches no module"),
        (SWAV | {"model": {"regnet": SMALL_REGNET}}, "model.head is missing"),
        (
            SWAV
            | {
                "model": {
                    "regnet": SMALL_REGNET,
                    "head": {"swav": {"widths": [8], "prototypes": [5], "dropout": 0.1}},
                }
            },
            "one width gives one layer",
        ),
        (
            SWAV
            | {"data": SWAV["data"] | {"crops": [{"size": 16}, {"size": 8}]}, "cut": {"data": 2}},
            "would see one value of each channel",
        ),
        (tiny_job(batch_norm={"sync": True}), "the model has no batch norm"),
        (
            tiny_example("fp32", "plain") | {"batch_size": 6},
            "a micro-batch of 3 samples, but model.regnet takes exactly 2",
        ),
        (
            tiny_job(
                model={"regnet": SMALL_REGNET, "head": {"classifier": {"classes": 2}}},
                loss="mse",
                data={"synthetic": {"samples": 9, "shape": [3, 8, 8]}},
                cut={"data": 4},
            ),
            "would see one value of each channel",
        ),
    ],
)
def test_a_setting_that_cannot_work_is_refused(cli, job, named):
    assert named in cli.refusal(job)
