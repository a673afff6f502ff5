"""The error of each elementary function: on a sample of all fp32 inputs, or on every one."""

import math

import pytest
import torch
from harness import sweep
from kernels import portable
from torch.nn import functional

aten = torch.ops.aten
SMALLEST = 2.0**-149


def slope(backward, **named):
    return lambda x: backward(torch.ones_like(x), x, **named)


def cumulative(x):
    return torch.erfc(-x / math.sqrt(2)) / 2


def gate(x):
    return torch.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))


# Each entry has the function, a reference for fp64 if PyTorch's own loses digits, and a bound. The
# bound counts units in the last place, of the result or of the floor if that is larger. A function
# with the bound 0.501 is rounded correctly, but for results within 0.001 units of a tie.
ROUNDED = (0.501, 0)
FUNCTIONS = {
    "exp": (torch.exp, None, ROUNDED),
    "expm1": (torch.expm1, None, ROUNDED),
    "log": (torch.log, None, ROUNDED),
    "log1p": (torch.log1p, None, ROUNDED),
    "sin": (torch.sin, None, ROUNDED),
    "cos": (torch.cos, None, ROUNDED),
    "tanh": (torch.tanh, None, ROUNDED),
    "erf": (torch.erf, None, ROUNDED),
    "pow": (lambda x: 10_000**x, None, ROUNDED),
    "softplus": (functional.softplus, None, ROUNDED),
    "sqrt": (torch.sqrt, None, ROUNDED),
    "rsqrt": (torch.rsqrt, None, (1.5, 0)),
    "sigmoid": (torch.sigmoid, None, (3, 1e-30)),
    "silu": (functional.silu, None, (4, 1e-28)),
    "gelu": (functional.gelu, lambda x: x * cumulative(x), (9, 0.01)),
    "gelu by tanh": (
        lambda x: functional.gelu(x, approximate="tanh"),
        lambda x: x * gate(x),
        (16, 0.01),
    ),
    "slope of silu": (slope(aten.silu_backward), None, (12, 1)),
    "slope of gelu": (slope(aten.gelu_backward), None, (4, 1)),
    "slope of gelu by tanh": (slope(aten.gelu_backward, approximate="tanh"), None, (20, 1)),
}


def largest_error(name, x):
    function, reference, (_, floor) = FUNCTIONS[name]
    with portable():
        found = function(x)
    wanted = (reference or function)(x.double())
    # Clearing the fraction of a number leaves the power of two at or below it.
    power = (wanted.abs().clamp_min_(floor).view(torch.int64) & -(1 << 52)).view(torch.float64)
    errors = (found - wanted).abs_().div_(power.mul_(2.0**-23).clamp_min_(SMALLEST))
    if not (worst := errors.max().item()) < 100:
        # Infinities and NaNs must be the reference's.
        is_same = (found == wanted.float()) | (found.isnan() & wanted.isnan())
        worst = errors.masked_fill_(is_same, 0).max().item()
    return math.inf if math.isnan(worst) else worst


@pytest.mark.parametrize("stride", sweep([1, 8191], quick=[8191]))
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_of_fp32_is_within_its_bound(name, stride):
    chunk = stride << 16
    ranges = ((first, min(first + chunk, 2**31)) for first in range(-(2**31), 2**31, chunk))
    inputs = (torch.arange(*ends, stride).int().view(torch.float32) for ends in ranges)
    ends = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan])
    worst = max(max(largest_error(name, x) for x in inputs), largest_error(name, ends))
    print(f"{name}: {worst:.4f} units in the last place")
    assert worst <= FUNCTIONS[name][2][0]


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf"])
def test_a_function_of_fp64_is_within_a_few_units_of_pytorchs(name):
    generator = torch.Generator().manual_seed(0)
    anywhere = torch.randint(-(2**63), 2**63 - 1, (100_000,), generator=generator)
    near = torch.randn(100_000, dtype=torch.float64, generator=generator)
    x = torch.cat([anywhere.view(torch.float64), near, 300 * near])
    with portable():
        found = getattr(torch, name)(x)
    torch.testing.assert_close(
        found, getattr(torch, name)(x), rtol=8 * 2.0**-52, atol=1e-323, equal_nan=True
    )
