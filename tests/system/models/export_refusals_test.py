"""`lockstep.export` refuses what an archive would lose, and names the module and the line."""

import collections
import copy
import inspect
import random
import re

import lockstep
import numpy as np
import pytest
import torch
from exported import export
from exporter_rigs import Three, rows
from torch import nn
from torch.autograd import Function
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


class Clip(Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-100, 100)


class ThroughNumpy(Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return torch.from_numpy(gradient.numpy() * 2)


def clips(model, x):
    return Clip.apply(x)


def leaves_pytorch(model, x):
    return ThroughNumpy.apply(x)


def hooks_a_tensor(model, x):
    x.register_hook(lambda gradient: gradient.clamp(-100, 100))
    return x


def counts_steps(model, x):
    model.calls = getattr(model, "calls", 0) + 1
    return x * (1 if model.calls < 1000 else 2)


def draws_in_python(model, x):
    return x * (1 if random.random() < 2 else 0)


def draws_in_numpy(model, x):
    return x + np.random.normal()


def branches_on_a_value(model, x):
    return x if x.sum() > 0 else -x


def drops_layers(model, x):
    return x if torch.rand([]) < 0.1 else model.layers[1](x)


def fixes_the_batch(model, x):
    return x.view(4, 6)


def constrains_a_weight(model, x):
    model.layers[1].weight.data.clamp_(-0.1, 0.1)
    return x


def assigns_unchanged_data(model, x):
    model.layers[1].weight.data = model.layers[1].weight.data.clamp(-100, 100)
    return x


def takes_a_share_of_the_rows(model, x):
    return x + x.topk(int(0.7 * x.shape[0]), 0).values.mean()


def penalises_a_gradient(model, x):
    (slope,) = torch.autograd.grad(model.layers[1](x).tanh().sum(), x, create_graph=True)
    return x + slope


def needs_values_inside_pytorch(model, x):
    return x @ torch.cov(x.T)


def counts_in_numpy(model, x):
    vars(model).setdefault("count", np.zeros(1))[0] += 1
    return x


def keeps_the_first_weights(model, x):
    first = vars(model).setdefault("first", model.layers[1].weight.detach().clone())
    return x @ (2 * model.layers[1].weight - first)


def keeps_the_first_batch(model, x):
    return x - vars(model).setdefault("mean", x.detach().mean(0))


def is_broken(model, x):
    return x @ torch.ones(5, 6)


@pytest.mark.parametrize(
    ("middle", "words"),
    [
        (clips, "Clip, whose backward .* is not linear"),
        (leaves_pytorch, "ThroughNumpy, whose backward .* cannot be differentiated"),
        (hooks_a_tensor, "registers a hook on a tensor"),
        (counts_steps, "changes the Python number calls"),
        (draws_in_python, "draws from Python's random"),
        (draws_in_numpy, "draws from NumPy's random"),
        (branches_on_a_value, "lets a tensor's value decide"),
        (drops_layers, "if this is layer drop"),
        (fixes_the_batch, "only for the example's number of rows"),
        (constrains_a_weight, r"writes to the parameter layers\.1\.weight"),
        (assigns_unchanged_data, r"assigns to a tensor's \.data"),
        (takes_a_share_of_the_rows, "only for the example's number of rows"),
        (penalises_a_gradient, "takes a gradient within the forward"),
        (needs_values_inside_pytorch, "calls cov, which here needs a tensor's values"),
        (counts_in_numpy, "changes the Python number count"),
        (keeps_the_first_weights, "keeps first for later steps"),
        (keeps_the_first_batch, "keeps mean for later steps"),
        (is_broken, "fails on the example in PyTorch itself"),
    ],
)
def test_a_refusal_names_the_module_and_the_line(cli, middle, words):
    model = Three(middle)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(lockstep.ExportError, match=words) as refusal:
        export(cli, model, rows())
    line = inspect.getsourcelines(middle)[1] + 1
    assert str(refusal.value).startswith(f"the model (Three), at {__file__}:{line}, ")
    assert not (cli.folder / "model.pt2").exists()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_every_hook_on_a_gradient_is_named(cli):
    model = Three()
    model.layers[0].weight.register_hook(lambda gradient: -gradient)
    model.layers[1].register_full_backward_hook(lambda module, inputs, outputs: None)
    model.layers[2].bias.register_post_accumulate_grad_hook(lambda parameter: None)
    with pytest.raises(lockstep.ExportError) as refusal:
        export(cli, model, rows())
    owners = re.findall(
        r"(layers\S+)[^;]* has the hook [^;]*export_refusals_test.py:\d+", str(refusal.value)
    )
    assert sorted(owners) == ["layers.0.weight", "layers.1", "layers.2.bias"]


def remembers(model, x):
    before, model.last = getattr(model, "last", 0), x.detach().mean(0)
    return x + before


def remembers_and_assigns_a_buffer(model, x):
    model.norm.running_mean = model.norm.running_mean + 1
    return remembers(model, x)


def reads_a_long_queue(model, x):
    queue = vars(model).setdefault("queue", collections.deque(maxlen=500))
    queue.append(x.detach())
    return x + queue[0].mean() if len(queue) == queue.maxlen else x


def hooks_a_node(model, x):
    x = model.layers[1](x)
    x.grad_fn.register_prehook(lambda gradients: (gradients[0] * 2,))
    return x


def seeds_itself(model, x):
    torch.manual_seed(3)
    return x + torch.randn_like(x)


def normalises_twice(model, x):
    return checkpoint(model.norm, x, use_reentrant=True)


@pytest.mark.parametrize(
    ("middle", "words"),
    [
        (remembers, "In step 2 on the example, the loss is"),
        (remembers_and_assigns_a_buffer, "keeps last for later steps"),
        (reads_a_long_queue, "keeps queue.* With other weights and data, the loss is"),
        (hooks_a_node, r"In step 1 on the example, the gradient of layers\.1\.bias is off by 0.5 "),
        (seeds_itself, "In step 1 on the example, the loss is"),
        (normalises_twice, r"the buffer norm\.running_mean has other values"),
        (lambda model, x: model.unlisted[0](x), r"never train: unlisted\[0\]\.bias, unl"),
    ],
)
def test_the_comparison_finds_what_else_a_trace_loses(cli, middle, words):
    model = Three(middle)
    model.norm, model.unlisted = nn.BatchNorm1d(6), [nn.Linear(6, 6)]
    with pytest.raises(lockstep.ExportError, match=words):
        export(cli, model, rows())


def test_a_buffer_that_only_the_first_batch_sets_is_refused(cli):
    def loss(model, x, y):
        if not model.is_ready:
            model.mean.copy_(x.mean(0))
            model.is_ready = True
        return model(x - model.mean, y)

    model = Three()
    model.is_ready, model.mean = False, nn.Buffer(torch.zeros(6))
    with pytest.raises(lockstep.ExportError, match=r"keeps is_ready .* the buffer mean has other"):
        export(cli, model, rows(), loss)


@pytest.mark.parametrize("view", [torch.t, torch.detach, lambda weight: weight[:1].expand(6, 6)])
@pytest.mark.parametrize("kind", [nn.Parameter, nn.Buffer])
def test_two_tensors_in_the_same_memory_are_refused(cli, view, kind):
    model = Three(lambda model, x: model.layers[1](x) @ model.twin)
    model.twin = kind(view(model.layers[0].weight.detach()))
    with pytest.raises(lockstep.ExportError, match="are two tensors in the same memory") as refusal:
        export(cli, model, rows())
    assert {"twin", "layers.0.weight"} <= set(str(refusal.value).split())


def test_a_ctc_loss_is_refused_in_our_words(cli):
    def loss(model, x, y, frames, lengths):
        return functional.ctc_loss(model(x).log_softmax(2).transpose(0, 1), y, frames, lengths)

    data = {"x": torch.randn(4, 7, 6), "y": torch.ones(4, 2, dtype=torch.long)}
    data |= {"frames": torch.full((4,), 7), "lengths": torch.full((4,), 2)}
    with pytest.raises(
        lockstep.ExportError, match=r"the loss, at .*export_refusals_test.py:\d+, .* CTC"
    ):
        export(cli, nn.Linear(6, 3), data, loss)
