"""`lockstep check` on scripts that train on a GPU."""

import pytest
from check_cases import FAULTY, check, command_of

pytestmark = [pytest.mark.full, pytest.mark.values]


def on_device(cli, case):
    return command_of(f"{case} {cli.device}")


@pytest.mark.parametrize(
    "case",
    [
        "1 loop mlp dropout clip",
        "1 loop resnet sgd",
        "1 loop lstm clip warms_up",
        "2 loop mlp ddp fp16 fused",
        "2 loop decoder tp",
        "2 loop decoder fsdp1 policy clip",
        "2 loop llama fsdp2 policy clip",
        "2 loop gpt2 ddp dropout recompute",
        "2 loop llama ddp autocast dropout",
        "1 with_trainer llama bf16",
    ],
)
def test_a_correct_script_is_equivalent(cli, case):
    script = check(cli, on_device(cli, case))["runs"][1]
    assert (script["verdict"], script["step"]) == ("EQUIVALENT", 8)
    assert script["smallest_visible_fault"] < 3e-3


@pytest.mark.parametrize(
    "case",
    [
        "2 loop llama fsdp2 mean_of_means",
        "1 loop resnet undivided",
        "1 loop mlp dropout forgets_masks",
    ],
)
def test_a_fault_is_found_with_its_step_and_cause(cli, case):
    found = check(cli, on_device(cli, case), code=1)["runs"][1]["first_difference"]
    assert (found["step"], found["phase"], found.get("pattern")) == FAULTY[case][:3]
