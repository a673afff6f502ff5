"""An exported model whose operators are portable only with other arguments."""

import pytest
import torch
from exported import archive_job, export
from torch import nn
from torch.nn import functional


class Embedded(nn.Module):
    def __init__(self, function=lambda x: x, **settings):
        super().__init__()
        self.table = nn.Embedding(5, 37, **settings)
        self.function = function

    def forward(self, ids):
        return self.function(self.table(ids)).square().mean()


def job_of(cli, model):
    data = {"ids": torch.randint(5, (10, 11), generator=torch.Generator().manual_seed(0))}
    export(cli, model, data)
    return archive_job(cli, data, cut={"data": 1})


@pytest.mark.parametrize(
    ("argument", "settings"),
    [
        # LibTorch scales each row of this gradient with an FMA only where the processor has one.
        ("scale_grad_by_freq", {"scale_grad_by_freq": True}),
        ("mode", {"function": lambda x: functional.pad(x, (2, 2), "reflect")}),
        ("ord", {"function": lambda x: torch.linalg.vector_norm(x, 3, dim=2)}),
    ],
)
def test_the_reason_for_vendor_arithmetic_names_the_argument(cli, forked_ranks, argument, settings):
    job = job_of(cli, Embedded(**settings))
    reason = f", with this `{argument}`, has no portable kernel"
    assert reason in cli("plan", cli.write(job)).stdout
    assert reason in cli.refusal(job | {"arithmetic": "portable"})


def test_the_usual_arguments_are_portable(cli, forked_ranks):
    job = job_of(cli, Embedded(lambda x: functional.pad(x, (2, 2)).norm(dim=2)))
    assert "  portable arithmetic\n" in cli("plan", cli.write(job)).stdout
