"""A generated model matches eager PyTorch on the whole batch, or is refused or warned of."""

import collections
import itertools
import json
import warnings

import generated
import lockstep
import pytest
import torch
from exported import archive_job, assert_trains_as_eager, export
from harness import QUIET, sweep

pytestmark = pytest.mark.usefixtures("forked_ranks", "doubles")

# The layers that no archive can hold, and those whose result depends on the cut.
REFUSED = {"python_counter", "python_memory", "value_branch", "weight_hook", "tensor_hook"}
REFUSED |= {"clipped_gradient", "gru_over_rows", "first_call", "assigned_data", "shared_memory"}
RELATING = {"running_mean", "centred_gradient", "centred", "standardised_data", "mixup"}
RELATING |= {"softmax_over_rows", "flipped_rows", "running_sum", "first_row", "by_largest"}
RELATING |= {"row_number", "interleaved", "tracked_instance_norm"}
RELATING |= {"attention_over_rows", "embedding_by_frequency"}
NORMALISING = {"batch_norm", "batch_norm_without_buffers"}
# The traces of these hold only for an even number of rows.
SIZED = {"size_branch", "scrambled"}
ALL_LAYERS = generated.LAYERS | generated.SEQUENCE_LAYERS
HARMLESS = [name for name in ALL_LAYERS if name not in REFUSED | RELATING | NORMALISING | SIZED]


@pytest.fixture
def doubles():
    """An fp64 job gives fp64 wherever the model leaves the dtype to PyTorch's default."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def cluster(cli, lasting_cluster):
    cli.env["LOCKSTEP_COORDINATOR"] = lasting_cluster.address
    return cli


def train(cli, model, data, **changes):
    """Trains the exported model. Returns "warned", or "matched" once that has been checked."""
    job = archive_job(
        cli,
        data,
        steps=2,
        batch_size=len(data["x"]) // 2,
        precision="fp64",
        optimizer={"sgd": {"lr": 0.05}, "clip_norm": 2.0},
        **changes,
    )
    process = cli.start("lockstep", "run", cli.write(job), "--out", "out", "--json", **QUIET)
    out, errors = process.communicate()
    if process.returncode == 2:
        return "refused"
    result = json.loads(out)
    cli("delete", result["id"])
    if any("may depend on cut.data" in warning for warning in result.get("warnings", [])):
        return "warned"
    assert process.returncode == 0, errors
    assert_trains_as_eager(cli, job, model, data, tolerance=1e-8)
    return "matched"


def outcomes_of(cli, mesh=None, **recipe):
    """Returns the outcome on 1 and on 3 micro-batches and, after a warning, that of its advice."""
    model, data = generated.build(**recipe)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "these modules are in eval mode")
            export(cli, model, data, lambda model, **batch: model(**batch))
    except lockstep.ExportError:
        return ["refused", "refused"]
    three = {"cut": {"data": 3}, "mesh": mesh}
    outcomes = [train(cli, model, data), train(cli, model, data, **three)]
    if outcomes[1] == "warned":
        syncs = NORMALISING & {*recipe.get("before", ()), *recipe.get("behind", ())}
        norm = {"sync": True} if syncs else None
        outcomes.append(
            train(cli, model, data, **three, loss={"whole_batch": True}, batch_norm=norm)
        )
    return outcomes


def test_all_additive_terms_in_one_loss(cluster):
    terms = dict.fromkeys(generated.ADDITIVE_TERMS, 0.1)
    assert outcomes_of(cluster, {"shard": 2}, terms=terms) == ["matched"] * 2


def test_all_terms_in_one_loss_on_the_whole_batch(cluster):
    terms = dict.fromkeys(generated.TERMS, 0.1)
    assert outcomes_of(cluster, {"shard": 2}, terms=terms) == ["matched", "warned", "matched"]


def test_all_harmless_layers_in_one_model(cluster):
    assert outcomes_of(cluster, before=HARMLESS, pooling="last") == ["matched"] * 2


@pytest.mark.full
@pytest.mark.parametrize("name", generated.TERMS)
def test_each_term(cluster, name):
    later = ["matched"] if name in generated.ADDITIVE_TERMS else ["warned", "matched"]
    assert outcomes_of(cluster, terms={name: 1}) == ["matched", *later]


@pytest.mark.parametrize(
    "name", sweep(ALL_LAYERS, quick=["centred_gradient", "embedding_by_frequency", "running_mean"])
)
def test_each_layer(cluster, name):
    wanted = ["matched"] * 2
    if name in REFUSED:
        wanted = ["refused"] * 2
    elif name in SIZED:
        wanted = ["warned"] * 3
    elif name not in HARMLESS:
        wanted = ["matched", "warned", "matched"]
    terms = {"tokens": 1, "mse": 0.5}
    assert outcomes_of(cluster, before=[name], pooling="masked", terms=terms) == wanted


def is_an_oracle(recipe):
    """Whether PyTorch's own gradient survives rounding. That of the std of equal rows does not."""
    gradients = []
    for noise in (0, 1e-14):
        model, data = generated.build(**recipe)
        for parameter in model.parameters():
            parameter.data *= 1 + noise * torch.randn_like(parameter)
        model(**{name: rows[: len(rows) // 2].clone() for name, rows in data.items()}).backward()
        found = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
        gradients.append(torch.cat(found))
    return torch.allclose(*gradients, rtol=1e-9, atol=1e-9, equal_nan=True)


@pytest.mark.parametrize("models", sweep([10, 500], quick=[10]))
def test_no_generated_model_differs_in_silence(cluster, models):
    counts = [collections.Counter() for _ in range(3)]
    recipes = filter(is_an_oracle, map(generated.draw, itertools.count()))
    for recipe in itertools.islice(recipes, models):
        print(recipe)
        outcomes = outcomes_of(cluster, {"shard": 3} if recipe["seed"] % 5 == 0 else None, **recipe)
        for count, outcome in zip(counts, outcomes, strict=False):
            count[outcome] += 1
    for title, count in zip(["1 tile", "3 tiles", "3 tiles, as advised"], counts, strict=True):
        print(f"{title}: {dict(count)}")
    # Refusing or warning of everything would be no answer.
    assert counts[0]["matched"] >= 0.7 * models
    assert counts[1]["matched"] >= 0.4 * models
