"""An archive of `lockstep.export` trains as the eager model does."""

import copy

import pytest
import torch
import transformers
from exported import archive_job, assert_trains_as_eager, export
from exporter_rigs import Three, after, rows
from harness import assert_same_exports, on_meshes, sweep
from torch import nn
from torch.autograd import Function
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.usefixtures("shared_cluster")


class Reverse(Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.neg() * ctx.factor, None


class RoundThrough(Function):
    @staticmethod
    def forward(x):
        return (x * 4).round() / 4

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        gradient = gradient.clone()
        gradient[ctx.saved_tensors[0].abs() > 0.4] = 0
        return gradient


class SignedLinear(Function):
    """Two inputs and two outputs, and a backward that is not the forward's derivative."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, x, weight, bias):
        ctx.save_for_backward(x, weight)
        largest = x.argmax(1)
        ctx.mark_non_differentiable(largest)
        return x @ weight.sign().t() + bias, largest

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, gradient, _):
        x, weight = ctx.saved_tensors
        return gradient @ weight, gradient.t() @ x, gradient.sum(0)


reverse = Reverse.apply


def taught_in_inference_mode(model, x):
    with torch.inference_mode():
        teacher = model.layers[1](2 * x)
    return model.layers[1](x) - teacher.clone()


def frozen_for_one_call(model, x):
    model.layers[1].requires_grad_(False)
    first = model.layers[1](x)
    model.layers[1].requires_grad_(True)
    return model.layers[1](first)


def cached(model, x):
    if not hasattr(model, "waves"):
        model.waves = torch.arange(6).sin().to(x)
    return model.layers[1](x + model.waves)


HELD = {
    "inference_mode": taught_in_inference_mode,
    "frozen_for_one_call": frozen_for_one_call,
    "cached_constant": cached,
    "distribution": after(lambda x: torch.distributions.Normal(x, x.exp()).log_prob(x.sin())),
    "gaussian_nll": after(
        lambda x: functional.gaussian_nll_loss(x, x.sin(), x[:, 0].abs(), True, 0.2, "none")
    ),
    "reentrant_checkpoint": lambda model, x: checkpoint(model.layers[1], x, use_reentrant=True),
    "checkpoint": lambda model, x: checkpoint(model.layers[1], x, use_reentrant=False),
    "reversed_gradient": after(lambda x: reverse(x, 0.5)),
    "straight_through": after(RoundThrough.apply),
    "own_linear": lambda model, x: SignedLinear.apply(x, *model.layers[1].parameters())[0],
    "function_in_a_checkpoint": lambda model, x: checkpoint(
        lambda x: reverse(model.layers[1](x), 2), x, use_reentrant=True
    ),
    "data": after(lambda x: x - x.data + x.data.sign()),
    "len": after(lambda x: x.view(len(x), 2, 3).softmax(1).flatten(1)),
    "no_layer_drop": lambda model, x: x if torch.rand([]) < 0 else model.layers[1](x),
}


@pytest.mark.parametrize("name", HELD)
def test_what_a_plain_trace_loses_trains_as_in_pytorch(cli, name):
    model, data = Three(HELD[name]), rows()
    export(cli, model, data)
    job = archive_job(cli, data)
    result = cli.run(on_meshes(job, {"shard": 3}))
    assert_same_exports(cli, result)
    assert "warnings" not in result
    assert_trains_as_eager(cli, job, model, data, folder="out/reference")


def selects_twice(model, x, y):
    logits = model.layers[1](model.layers[0](model.layers[2](x)))
    return functional.cross_entropy(logits[y.view(-1) != -100], y[y.view(-1) != -100])


def selects_before_and_after_a_write(model, x, y):
    logits = model.layers[1](model.layers[0](model.layers[2](x)))
    y, mask = y.clone(), y != 5
    first = logits[y > 0].sum() + logits.detach()[mask].square().sum()
    y -= 2
    mask &= y > 1
    return first + logits[y > 0].sum() + logits[mask].square().sum() + logits[y != 5].sum()


@pytest.mark.parametrize("loss", [selects_twice, selects_before_and_after_a_write])
def test_masks_count_as_one_only_while_they_are_equal(cli, loss):
    model, data = Three(), rows()
    export(cli, model, data, loss)
    job = archive_job(cli, data, cut={"data": 3})
    assert "warnings" not in cli.run(job)
    assert_trains_as_eager(cli, job, model, data, loss)


def test_parameters_may_be_separate_parts_of_one_tensor(cli):
    model, data = Three(), rows()
    both = torch.randn(6, 12) / 3
    model.layers[0].weight, model.layers[1].weight = map(nn.Parameter, both.chunk(2, 1))
    export(cli, model, data)
    job = archive_job(cli, data)
    cli.run(job)
    assert_trains_as_eager(cli, job, model, data)


def test_a_custom_function_works_on_the_tensor_and_pipeline_axes(cli):
    model, data = Three(HELD["straight_through"]), rows()
    export(cli, model, data)
    plan = {"column": ["layers.1"], "row": ["layers.2"]}
    job = archive_job(cli, data, cut={"data": 2, "tensor": 2}, recompute=True)
    job["model"]["tensor_plan"] = plan
    assert_same_exports(cli, cli.run(on_meshes(job, {"tensor": 2, "pipeline": 2})))
    assert_trains_as_eager(cli, job, model, data, folder="out/reference")


def clamp_unseen(x):
    with torch.no_grad():
        x.clamp_(-0.2, 0.2)
    return x


def test_a_write_under_no_grad_passes_the_gradient_on_in_tensor_slices(cli):
    model, data = Three(after(clamp_unseen)), rows()
    export(cli, model, data)
    job = archive_job(cli, data, cut={"tensor": 2})
    job["model"]["tensor_plan"] = {"column": ["layers.1"], "row": ["layers.2"]}
    assert "warnings" not in cli.run(job)
    assert_trains_as_eager(cli, job, model, data)


def test_a_forward_hook_is_traced(cli):
    model, data = Three(), rows()
    model.layers[1].register_forward_hook(lambda module, inputs, output: output * 3)
    export(cli, model, data)
    job = archive_job(cli, data)
    cli.run(job)
    assert_trains_as_eager(cli, job, model, data)


def test_a_module_in_eval_mode_stays_so_and_the_user_is_told(cli):
    model, data = Three(lambda model, x: model.norm(model.layers[1](x))), rows()
    model.norm = nn.BatchNorm1d(6).eval()
    with pytest.warns(UserWarning, match="stay so in training: norm"):
        export(cli, model, data)
    job = archive_job(cli, data, cut={"data": 3})
    assert "warnings" not in cli.run(job)
    assert_trains_as_eager(cli, job, model, data)


def test_validation_warns_of_code_that_eval_mode_would_change(cli):
    data = rows()
    validation = {"data": {"tensors": "rows.safetensors"}}
    export(cli, Three(lambda model, x: model.layers[1](x) * (2 if model.training else 1)), data)
    (warning,) = cli.json("plan", cli.write(archive_job(cli, data, validation=validation)))[
        "warnings"
    ]
    assert "eval mode differs" in warning
    export(
        cli,
        Three(lambda model, x: functional.dropout(model.layers[1](x), 0.5, model.training)),
        data,
    )
    assert "warnings" not in cli.json("plan", "job.yaml")


def test_the_export_leaves_the_model_and_the_generators_as_they_were(cli):
    def middle(model, x):
        model.log.append(x.detach())
        model.last = x
        return functional.dropout(model.norm(model.spectral(x)), 0.5, model.training)

    model = Three(middle)
    model.norm, model.log = nn.BatchNorm1d(6), []
    model.spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6))
    model.eval().layers[2].train()
    gradient = model.layers[0].weight.grad = torch.ones(6, 6)
    before, tensors = copy.deepcopy(model.state_dict()), model.state_dict(keep_vars=True)
    modes, generator = [module.training for module in model.modules()], torch.get_rng_state()
    with pytest.warns(UserWarning, match="each step adds to log, and the archive does not"):
        export(cli, model, rows())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(now is tensors[name] for name, now in model.state_dict(keep_vars=True).items())
    assert [module.training for module in model.modules()] == modes
    assert [p.grad for p in model.parameters() if p.grad is not None] == [gradient]
    assert gradient.eq(1).all()
    assert (model.log, hasattr(model, "last")) == ([], False)
    assert torch.equal(torch.get_rng_state(), generator)


def save_without_the_exporter(cli, model, data):
    sizes = [{0: torch.export.Dim.DYNAMIC}] * len(data)
    program = torch.export.export(model, tuple(data.values()), dynamic_shapes=sizes)
    torch.export.save(program, cli.folder / "model.pt2")


def test_the_engine_refuses_a_loss_that_reaches_no_parameter(cli):
    data = rows()
    save_without_the_exporter(cli, Three(HELD["reentrant_checkpoint"]), data)
    assert "reaches no parameter" in cli.refusal(archive_job(cli, data))


def test_the_engine_names_the_parameters_that_get_no_gradient(cli):
    data = rows()
    save_without_the_exporter(cli, Three(HELD["straight_through"]), data)
    (warning,) = cli.run(archive_job(cli, data))["warnings"]
    assert (
        "no gradient to layers.0.weight, layers.0.bias, layers.1.weight, layers.1.bias;" in warning
    )


def overwrites_a_saved_tensor(model, x):
    x = model.layers[1](x).sigmoid()
    return x.mul_(2)


@pytest.mark.parametrize(
    ("middle", "words"),
    [
        (overwrites_a_saved_tensor, "modified by an inplace operation"),
        (after(lambda x: x + x // 2), "floor_divide"),
        (after(lambda x: x + torch.linalg.inv(torch.zeros(6, 6))[0]), "singular"),
    ],
)
def test_an_archive_that_would_fail_at_step_1_is_refused(cli, middle, words):
    data = rows()
    save_without_the_exporter(cli, Three(middle), data)
    error = cli.refusal(archive_job(cli, data))
    assert "step 1 would fail" in error
    assert words in error


def test_a_failure_in_the_smaller_micro_batches_is_refused(cli):
    data = rows()
    export(cli, Three(after(lambda x: x + x.flatten().kthvalue(20).values)), data)
    assert "step 1 would fail" in cli.refusal(archive_job(cli, data, cut={"data": 3}))


def test_batch_norm_over_one_value_is_refused(cli):
    model, data = Three(lambda model, x: model.norm(model.layers[1](x))), rows()
    model.norm = nn.BatchNorm1d(6)
    export(cli, model, data)
    assert "one value of each channel" in cli.refusal(archive_job(cli, data, cut={"data": 6}))


@pytest.mark.parametrize("save", [export, save_without_the_exporter])
def test_an_example_with_int32_labels_trains(cli, save):
    model, data = Three(), rows()
    narrow = data | {"y": data["y"].int()}
    save(cli, model, narrow)
    job = archive_job(cli, narrow, cut={"data": 3})
    cli.run(job)
    assert_trains_as_eager(cli, job, model, data)


def test_a_branch_on_the_batch_size_gets_a_warning(cli):
    data = rows()
    export(cli, Three(after(lambda x: x * 2 if x.shape[0] % 2 else x)), data)
    assert "warnings" not in cli.json("plan", cli.write(archive_job(cli, data)))
    (warning,) = cli.json("plan", cli.write(archive_job(cli, data, cut={"data": 2})))["warnings"]
    assert "which a micro-batch of 5 does not meet" in warning


SMALL = {"vocab_size": 50, "max_position_embeddings": 16, "dropout": 0.0}
SMALL_PAIR = {
    **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 24 for side in ("encoder", "decoder")},
    "d_model": 16,
}


def tokens():
    ids = torch.randint(3, 50, (10, 8))
    return {"input_ids": ids, "labels": ids.masked_fill(torch.rand(10, 8) < 0.3, -100)}


def bart():
    config = transformers.BartConfig(**SMALL, **SMALL_PAIR)
    return transformers.BartForConditionalGeneration(config), tokens()


def opt():
    config = transformers.OPTConfig(
        **SMALL, hidden_size=16, ffn_dim=24, num_hidden_layers=2, num_attention_heads=2
    )
    return transformers.OPTForCausalLM(config), tokens()


def whisper():
    ids = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}
    config = transformers.WhisperConfig(
        **SMALL_PAIR, **ids, vocab_size=50, num_mel_bins=4, max_source_positions=6
    )
    data = {"input_features": torch.randn(10, 4, 12), "labels": tokens()["labels"]}
    return transformers.WhisperForConditionalGeneration(config), data


def checkpointed_llama(is_reentrant):
    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    model = transformers.LlamaForCausalLM(config)
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    return model, tokens()


FAMILIES = {
    "bart": bart,
    "opt": opt,
    "whisper": whisper,
    "reentrant_llama": lambda: checkpointed_llama(True),
    "checkpointed_llama": lambda: checkpointed_llama(False),
}


@pytest.mark.parametrize("name", sweep(FAMILIES, quick=["opt", "reentrant_llama"]))
def test_transformers_with_layer_drop_0_or_checkpoints_train(cli, name):
    torch.manual_seed(0)
    model, data = FAMILIES[name]()
    export(cli, model, data)
    job = archive_job(cli, data, cut={"data": 3})
    assert "warnings" not in cli.run(job)
    assert_trains_as_eager(cli, job, model, data)
