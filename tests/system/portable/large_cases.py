"""Calls that cross the blocks of our kernels and need several threads, as functions and inputs."""

import torch
from torch.nn import functional


def numbers(*shape):
    """Returns numbers of both signs that depend only on the shape, and not on the processor."""
    count = torch.Size(shape).numel()
    generator = torch.Generator().manual_seed(count + len(shape))
    return torch.randint(-(2**23), 2**23, shape, generator=generator).float() / 2**22


def updates(update, slots, **settings):
    """Returns a case of two steps, which gives the weight and the optimizer's state."""

    def train(weight, *gradients):
        weight = weight.detach().clone()
        state = [[torch.zeros_like(weight)] for _ in range(slots)]
        for step, gradient in enumerate(gradients, start=1):
            tensors = [weight], [gradient.detach().clone()]
            update(tensors, state, step, lr=0.05, weight_decay=0.1, maximize=False, **settings)
        return weight, state

    return train, [numbers(40_003), numbers(40_003, 1)[:, 0], numbers(40_004)[1:] / 100]


def adamw(tensors, state, step, **settings):
    peaks, steps = state[2] if state[2:] else [], [torch.tensor(float(step))]
    torch._fused_adamw_(
        *tensors, *state[:2], peaks, steps, beta1=0.9, eps=1e-3, amsgrad=bool(peaks), **settings
    )


def sgd(tensors, state, step, **settings):
    usual = {"momentum": 0.9 * len(state), "dampening": 0, "nesterov": False}
    is_first = step == 1 and bool(state)
    torch._fused_sgd_(
        *tensors, state[0] if state else [], is_first_step=is_first, **usual | settings
    )


def large_cases():
    wide, other = numbers(37, 1031), numbers(1031, 37).t()
    ids = (numbers(9, 301) * 150).long() + 300
    unary = (
        *(torch.exp, torch.expm1, torch.sin, torch.cos, torch.tanh, torch.erf, torch.sigmoid),
        *(functional.silu, functional.gelu, functional.softplus, functional.logsigmoid),
    )
    cases = {function.__name__: (function, [wide]) for function in unary}
    for function in (torch.log, torch.log1p, torch.sqrt, torch.rsqrt, torch.reciprocal):
        cases[function.__name__] = (function, [wide.abs() + 0.25])
    for dims in (0, 1, 2, (0, 2), (0, 1, 2)):
        for function in (torch.sum, torch.mean, torch.var, torch.logsumexp):
            cases[f"{function.__name__} along {dims}"] = (
                lambda x, function=function, dims=dims: function(x, dims),
                [numbers(131, 3, 197)],
            )
    for rows, depth, columns in ((517, 259, 35), (7, 515, 531), (61, 1, 300), (1, 700, 1)):
        left, right = numbers(rows, depth), numbers(depth, columns + 3)[:, 3:]
        cases[f"mm of {rows}, {depth}, {columns}"] = (torch.mm, [left, right])
        cases[f"linear of {rows}, {depth}, {columns}"] = (
            functional.linear,
            [numbers(depth, rows).t(), numbers(columns, depth), numbers(columns)],
        )
    return cases | {
        "gelu by tanh": (lambda x: functional.gelu(x, approximate="tanh"), [wide]),
        "add with alpha": (lambda x, y: x.add(y, alpha=0.3), [wide, other]),
        "rsub with alpha": (lambda x, y: torch.rsub(x, y, alpha=0.3), [wide, other]),
        "with numbers": (lambda x: (x.add(0.1, alpha=3) * 0.7 - 0.3) / 1.1, [wide]),
        "broadcasts": (lambda x, y: (x * y - y) / (3 + y), [wide, numbers(1031)]),
        "in place": (lambda x: (x + 0).mul_(0.3).sigmoid_() + (x * x).pow_(1.5), [wide]),
        "pow": (lambda x, y: x**y + 3**y + x**2.5, [wide.abs() + 0.25, other]),
        "lerp": (lambda x, y: x.lerp(y, 0.3).lerp(x, y / 2), [wide, other]),
        "arange": (lambda x: x + torch.arange(0.1, 309.3, 0.3, dtype=x.dtype), [wide]),
        "cumsum": (lambda x: x.cumsum(1), [wide]),
        "norm": (lambda x: torch.linalg.vector_norm(x, dim=0), [wide]),
        "softmax": (lambda x: (x.softmax(1), x.log_softmax(0)), [wide * 4]),
        "layer_norm": (
            lambda x, weight, bias: functional.layer_norm(x, (259,), weight, bias),
            [numbers(3, 67, 259) + 1, numbers(259), numbers(1, 259)[0]],
        ),
        "rms_norm": (lambda x, w: functional.rms_norm(x, (1031,), w, 1e-6), [wide, numbers(1031)]),
        "bmm": (torch.bmm, [numbers(3, 70, 270), numbers(3, 19, 270).mT]),
        "patches": (
            lambda x, weight, bias: functional.conv2d(x, weight, bias, stride=(4, 5)),
            [numbers(3, 3, 34, 41), numbers(21, 3, 4, 5), numbers(21)],
        ),
        "filters by channel": (
            lambda x, weight, bias: functional.conv1d(x, weight, bias, 2, 3, 3, groups=67),
            [numbers(3, 200, 67).mT, numbers(67, 1, 4), numbers(67)],
        ),
        "embedding": (functional.embedding, [ids, numbers(601, 67)]),
        "index": (lambda rows, x: (x[rows], x.index_select(0, rows[0])), [ids, numbers(601, 67)]),
        "gather": (lambda rows, x: x.gather(0, rows[:, :1].expand(9, 67)), [ids, numbers(601, 67)]),
        "index_add": (
            lambda rows, x, y: x.index_add(0, rows[0], y),
            [ids, numbers(601, 67), numbers(301, 67)],
        ),
        "scatter_add": (
            lambda rows, x, y: x.scatter_add(0, rows, y),
            [ids, numbers(601, 301), numbers(9, 301)],
        ),
        "leaky_relu": (lambda x: functional.leaky_relu(x, 0.3), [wide]),
        "windows": (lambda x: (x.unfold(1, 7, 2), functional.unfold(x[None], 3)), [wide]),
        "cross_entropy": (
            lambda y, x: functional.cross_entropy(
                x, y.flatten() % 13, ignore_index=3, label_smoothing=0.1
            ),
            [ids, numbers(9 * 301, 13)],
        ),
        "adamw": updates(adamw, 2, beta2=0.999),
        "amsgrad": updates(adamw, 3, beta2=0.5),
        "sgd": updates(sgd, 0),
        "sgd with dampening": updates(sgd, 1, dampening=0.25),
        "nesterov": updates(sgd, 1, nesterov=True),
    }
