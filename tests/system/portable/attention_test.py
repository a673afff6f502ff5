"""Portable attention against its formula in fp64."""

import dataclasses

import pytest
import torch
from attention_cases import Case, drawn
from harness import sweep
from kernels import assert_near, portable, widened, with_gradients


def check(case, dtype, tolerance):
    inputs = [x.to(dtype) for x in case.inputs()]
    with portable():
        found = with_gradients(case.attend, *inputs)
    assert all(x.dtype == dtype for x in found)
    assert_near(found, with_gradients(case.by_formula, *map(widened, inputs)), tolerance, case)


@pytest.mark.parametrize("first", sweep(range(0, 1000, 100), quick=[0]))
def test_results_and_gradients_match_the_formula(first):
    for seed in range(first, first + 100):
        case = drawn(seed)
        check(case, torch.float32, 2e-5)
        # A lone key's gradient is 0, and in bf16 it is all the rounding of the saved output.
        is_narrow = seed % 2 == 1 and case.keys > 1 and case.window != 1
        check(case, *((torch.bfloat16, 4e-2) if is_narrow else (torch.float64, 1e-13)))


@pytest.mark.full
def test_a_long_document_loses_little_to_its_long_sums():
    check(Case(1, 1, 1, 8192, 8192, 64, 64, has_sinks=True), torch.float32, 5e-6)


@pytest.mark.parametrize("window", [0, 40])
def test_a_document_has_the_same_bits_alone_in_a_packed_row_and_under_a_mask(window):
    packed = Case(2, 4, 2, 333, 333, 20, 20, window=window, borders=[0, 77, 333, 338, 639, 666])
    masked = dataclasses.replace(packed, borders=None, window=0, mask=packed.visible())
    inputs = packed.inputs()
    with portable():
        together = with_gradients(packed.attend, *inputs)
        assert all(map(torch.equal, together, with_gradients(masked.attend, *inputs)))
        alone = Case(1, 4, 2, 301, 301, 20, 20, window=window)
        assert alone.attend(*(x[1:, :, 5:306] for x in inputs)).equal(together[0][1:, :, 5:306])


def test_the_backward_keeps_nothing_quadratic_even_with_dropout():
    case = Case(1, 2, 1, 600, 600, 8, 8, softcap=2, dropout=0.1)
    inputs, sizes = [x.requires_grad_() for x in case.inputs()], []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: sizes.append(x.numel()) or x, lambda x: x
    ):
        with portable():
            case.attend(*inputs)
        assert max(sizes) == inputs[0].numel()
        case.attend(*inputs)
        assert max(sizes) == 2 * 600 * 600


def test_a_mask_that_is_trained_gets_its_gradient():
    def attend_with(function):
        return lambda *inputs: function(dataclasses.replace(case, mask=inputs[3]), *inputs[:3])

    case = Case(2, 2, 2, 9, 9, 4, 4, is_causal=False)
    inputs = [*case.inputs(), torch.randn(2, 9, 9)]
    with portable():
        found = with_gradients(attend_with(Case.attend), *inputs)
    assert_near(found, with_gradients(attend_with(Case.by_formula), *map(widened, inputs)), 5e-6)
