"""Archives that hold for other sizes than the example's, or have no weights."""

import lockstep
import oracle
import pytest
import torch
import transformers
from exported import archive_job, assert_trains_as_eager
from exporter_rigs import Three, rows
from harness import assert_same_exports, on_meshes, read_metrics
from safetensors.torch import save_file
from small_models import VOCABULARY, save_small

pytestmark = pytest.mark.usefixtures("shared_cluster")

LENGTHS = {"input_ids": [1], "labels": -1}
WEIGHTS = {"exported": "model.pt2", "weights": {"from": "weights.safetensors"}}


def token_rows(length):
    ids = torch.randint(VOCABULARY, (10, length), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "labels": ids.clone()}


def test_a_class_on_the_meta_device_trains_at_any_length_from_its_folder(cli):
    model = save_small("gpt_neox", cli.folder / "model", use_cache=False, tie_word_embeddings=True)
    with torch.device("meta"):
        empty = transformers.AutoModelForCausalLM.from_config(model.config)

    with pytest.warns(UserWarning, match="its archive was not checked"):
        lockstep.export(empty, token_rows(5), cli.folder / "model.pt2", dynamic_dims=LENGTHS)

    assert all(one.is_meta for one in [*empty.parameters(), *empty.buffers()])
    for length in (3, 11):
        data = token_rows(length)
        job = archive_job(cli, data, model=WEIGHTS | {"weights": {"from": "model"}}, steps=2)
        assert_same_exports(cli, cli.run(on_meshes(job, {"shard": 3})))
        assert_trains_as_eager(cli, job, model, data, folder="out/reference", tolerance=2e-4)


def test_an_archive_without_weights_needs_them_only_to_start(cli):
    model, data = Three(), rows()
    save_file(model.state_dict(), cli.folder / "weights.safetensors")
    lockstep.export(Three().to("meta"), data, cli.folder / "model.pt2", check=False)
    assert "model.weights.from" in cli.refusal(archive_job(cli, data))
    job = archive_job(cli, data, model=WEIGHTS, steps=2, cut={"data": 2})

    job_id = cli.run(job)["id"]
    cli("resume", job_id, "--steps", 4, "--mesh", "shard=2", "--out", "resumed")

    assert_trains_as_eager(cli, job | {"steps": 4}, model, data, folder="resumed")
    some = {name: one for name, one in model.state_dict().items() if name != "layers.1.bias"}
    save_file(some, cli.folder / "weights.safetensors")
    job["model"] = WEIGHTS | {"weights": WEIGHTS["weights"] | {"allow_missing": ["*.bias"]}}
    assert "layers.1.bias" in cli.refusal(job)


def test_what_cannot_be_general_is_refused(cli):
    def export(model, **options):
        with pytest.raises(lockstep.ExportError) as refusal:
            lockstep.export(model, rows(), cli.folder / "model.pt2", **options)
        assert not (cli.folder / "model.pt2").exists()
        return str(refusal.value)

    assert "names z, but the example has x" in export(Three(), dynamic_dims={"z": 1})
    assert "must map names to dims" in export(Three(), dynamic_dims=[1])
    assert "dim 1 of y, whose shape is (10,)" in export(Three(), dynamic_dims={"y": 1})
    assert "size in dim 1 of x; remove" in export(Three(), dynamic_dims={"x": 1})
    model = Three()
    model.register_buffer("table", torch.ones(3), persistent=False)
    assert "nothing would give them values: table" in export(model.to("meta"))


def test_a_block_without_autocast_stays_in_fp32(cli):
    def middle(model, x):
        with torch.autocast("cpu", enabled=False):
            # In bf16, the sum would lose the layer's result.
            far = torch.nn.functional.linear(x.float(), model.layers[1].weight, model.offset)
            return 8 * (far - model.offset)

    model, data = Three(middle), rows()
    model.register_buffer("offset", torch.full((6,), 1024.0))
    lockstep.export(model, oracle.batch_of(data, 0, 4), cli.folder / "model.pt2")

    cli.run(archive_job(cli, data, precision="bf16", steps=1))

    metrics, wanted = read_metrics(cli.folder / "out"), model(**data)
    assert metrics["loss"][0] == pytest.approx(wanted.item(), rel=0.01)
    model.middle = lambda _, x: 0 * x
    assert metrics["loss"][0] != pytest.approx(model(**data).item(), rel=0.03)
