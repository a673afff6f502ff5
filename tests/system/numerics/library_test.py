"""The programs in examples/ that use the C++ library, each started as docs/parallelism.md says."""

import subprocess

from harness import BUILT


def outputs_of(commands):
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    outputs = [rank.communicate(timeout=120)[0] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0] * len(ranks)
    return outputs


def test_distributed_tensors_give_the_gradient_of_one_device(tmp_path):
    commands = [[BUILT / "examples/library", str(rank), tmp_path / "meet"] for rank in range(4)]
    (printed,) = {output.splitlines()[-1] for output in outputs_of(commands)}
    assert "the gradient is right" in printed


def test_a_session_learns_the_same_bits_on_any_number_of_ranks(tmp_path):
    def train(ranks):
        common = [str(ranks), tmp_path / f"meet-{ranks}"]
        commands = [[BUILT / "examples/session", str(rank), *common] for rank in range(ranks)]
        return [line for line in outputs_of(commands)[0].splitlines() if "Gloo" not in line]

    alone = train(1)
    *steps, fingerprint = alone
    losses = [float(line.split()[-1]) for line in steps]
    assert losses[-1] < 0.5 * losses[0]
    assert fingerprint.startswith("fingerprint ")
    assert train(4) == alone
