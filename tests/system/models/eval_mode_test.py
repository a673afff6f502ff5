"""Validation switches off the noise that a model's own eval mode does."""

import json
import zipfile

import lockstep
import pytest
import torch
import transformers
from class_jobs import MODEL, class_job, warm, write_rows
from exported import archive_job, export
from exporter_rigs import Three, rows
from harness import assert_same_exports, on_meshes, read_metrics, sweep
from lockstep._export import compare
from safetensors.torch import save_file
from small_models import save_small
from torchvision.ops import stochastic_depth

pytestmark = pytest.mark.usefixtures("shared_cluster")

VALIDATION = {"data": {"tensors": "rows.safetensors"}}
STANDING = {"steps": 2, "optimizer": {"sgd": {"lr": 0}}, "validation": VALIDATION}
KEEP = 0.7


def per_row(x):
    return x.shape[0], 1


NOISES = {
    "torchvision": lambda x: stochastic_depth(x, 1 - KEEP, "row"),
    "whole_batch": lambda x: stochastic_depth(x, 1 - KEEP, "batch"),
    "timm": lambda x: x * x.new_empty(per_row(x)).bernoulli_(KEEP).div_(KEEP),
    "unscaled": lambda x: x * x.new_empty(per_row(x)).bernoulli_(KEEP),
    "floor": lambda x: x.div(KEEP) * (KEEP + torch.rand(per_row(x), dtype=x.dtype)).floor_(),
    "compared": lambda x: x * (torch.rand_like(x) > 1 - KEEP).float() / KEEP,
    "jitter": lambda x: x * torch.empty_like(x).uniform_(0.5, 1.5),
    "gaussian": lambda x: x + torch.randn_like(x) * x.abs(),
    "centred": lambda x: x + (torch.rand_like(x) - 0.5) * 2,
}


def noisy(noise, is_always_on=False):
    def middle(model, x):
        branch = model.layers[1](x)
        return x + (noise(branch) if model.training or is_always_on else branch)

    return Three(middle)


def notes_of(path):
    with zipfile.ZipFile(path) as archive:
        (name,) = (one for one in archive.namelist() if one.endswith("lockstep.json"))
        return json.loads(archive.read(name))


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
@pytest.mark.parametrize("name", sweep(list(NOISES), quick=["torchvision", "floor", "jitter"]))
def test_noise_is_on_in_training_and_off_in_validation(cli, name):
    model, data = noisy(NOISES[name]), rows()
    export(cli, model, data)

    # Both draw the same distribution of losses.
    traced = compare.forward_of(torch.export.load(cli.folder / "model.pt2"))
    torch.manual_seed(0)
    with torch.no_grad():
        found, wanted = (
            torch.stack([forward() for _ in range(1500)])
            for forward in (lambda: traced(data), lambda: model(**data))
        )
    assert abs(found.mean() - wanted.mean()) < wanted.std() / 7
    assert found.std().item() == pytest.approx(wanted.std().item(), rel=0.1)

    job = archive_job(cli, data, **STANDING | {"steps": 8})
    result = cli.run(on_meshes(job, {"shard": 2}))
    assert_same_exports(cli, result)
    metrics = read_metrics(cli.folder / "out/reference")
    assert metrics["val_loss"][-1] == pytest.approx(model.eval()(**data).item(), rel=1e-6)
    assert max(metrics["loss"]) - min(metrics["loss"]) > 1e-3
    assert "warnings" not in result


def test_noise_that_eval_mode_keeps_stays_on_with_a_warning(cli):
    data = rows()
    export(cli, noisy(NOISES["timm"], is_always_on=True), data)
    plan = cli.json("plan", cli.write(archive_job(cli, data, validation=VALIDATION)))
    assert "eval mode turns off dropout, but not" in plan["warnings"][0]


@pytest.mark.parametrize(
    ("noise", "difference"),
    [(NOISES["timm"], None), (lambda x: x.tanh(), "only one mode calls tanh in the model")],
    ids=["noise", "code"],
)
def test_without_weights_the_two_modes_are_compared_by_their_code(tmp_path, noise, difference):
    class Branching(Three):
        def forward(self, x, y):
            hidden = self.layers[0](x)
            if self.training:
                hidden = noise(hidden)
            return torch.nn.functional.cross_entropy(hidden, y)

    with torch.device("meta"):
        model = Branching()
    lockstep.export(model, rows(), tmp_path / "model.pt2", check=False)
    note = notes_of(tmp_path / "model.pt2").get("eval_difference")
    assert (note and note.rpartition(": ")[2]) == difference


PATCHES = {"image_size": 16, "patch_size": 4, "drop_path_rate": 0.5}
STAGES = {"out_features": None, "out_indices": None, "depths": [2, 2], "drop_path_rate": 0.5}
IMAGE_CLASSES = {
    "dinov2": PATCHES,
    "beit": PATCHES | {"out_features": None, "out_indices": None},
    "convnext": STAGES | {"hidden_sizes": [8, 16], "num_stages": 2},
    "swin": PATCHES | STAGES | {"num_heads": [2, 2], "window_size": 2},
}


def assert_validates_as_eval_mode(cli, model, data, source):
    result = cli.run(warm(cli, class_job(model=source, batch_size=len(data["labels"]), **STANDING)))
    metrics = read_metrics(cli.folder / "out")
    assert metrics["val_loss"][-1] == pytest.approx(model.eval()(**data).loss.item(), rel=1e-5)
    assert abs(metrics["loss"][0] - metrics["loss"][1]) > 1e-5
    assert [one for one in result.get("warnings", []) if one.startswith("validation")] == []


@pytest.mark.parametrize("model_type", sweep(list(IMAGE_CLASSES), quick=["dinov2"]))
def test_a_class_validates_without_its_stochastic_depth(cli, model_type):
    factory = transformers.AutoModelForImageClassification
    model = save_small(model_type, cli.folder / "model", factory, **IMAGE_CLASSES[model_type])
    data = {"pixel_values": torch.randn(6, 3, 16, 16), "labels": torch.arange(6) % 2}
    save_file(data, cli.folder / "rows.safetensors")
    assert_validates_as_eval_mode(cli, model, data, {"hugging_face": "model"})


@pytest.mark.full
def test_a_class_validates_without_its_router_jitter(cli):
    model = save_small("mixtral", cli.folder / "model", router_jitter_noise=0.5)
    assert_validates_as_eval_mode(cli, model, write_rows(cli.folder), MODEL)
