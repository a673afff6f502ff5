"""The rows of the table on the visible GPUs, in bf16. They have never run on one."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

import torch
import transformers
import workloads
from contest import Line, Settings, hold, step_seconds, with_range
from launch import Timing
from workloads import Workload, prepare, write_job

TARGETS = {"eager": 1.2, "compiled": 1.0}
BF16_ROUNDING = 0.02


def flops_per_token(folder: Path, length: int) -> int:
    """Of forward and backward, counted as for PaLM: 6 a weight of a matrix, and full attention."""
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    products = (torch.nn.Linear, transformers.pytorch_utils.Conv1D)
    weights = sum(part.weight.numel() for part in model.modules() if isinstance(part, products))
    return int(6 * weights + 12 * config.num_hidden_layers * config.hidden_size * length)


def language_model(
    title: str, workload: Workload, axis: str, peak_tflops: float | None, settings: Settings
) -> Iterator[Line]:
    gpus = torch.cuda.device_count()
    # On one GPU, PyTorch is fastest with no wrapper, which is what `replicate: 1` gives it.
    axis = axis if gpus > 1 else "replicate"
    folder, base = prepare(workload, settings.folder)
    batch, length = gpus * base["batch_size"], base["data"]["sequence_length"]
    job = write_job(
        workload,
        settings.folder,
        axis,
        steps=settings.steps,
        batch_size=batch,
        mesh={axis: gpus},
        device="cuda",
        precision="bf16",
    )
    contest = hold(settings, job, BF16_ROUNDING, repeats_slower=True)
    flops = flops_per_token(folder / base["model"]["hugging_face"], length)

    def figures(runs: list[Timing]) -> str:
        rate = batch * length / step_seconds(runs)
        tflops = rate * flops / gpus / 1e12
        use = f"{tflops / peak_tflops:.1%} MFU" if peak_tflops else f"{tflops:.0f} TFLOP/s a GPU"
        return f"{rate:,.0f} tokens/s, {use}"

    for mode, runs in contest.theirs.items():
        gains = contest.gains(mode)
        yield Line(
            f"{title}, `{axis}: {gpus}` against {mode} PyTorch",
            figures(contest.ours),
            figures(runs),
            f"{with_range(gains)} the throughput",
            f"at least {TARGETS[mode]}×",
            median(gains) >= TARGETS[mode],
            tuple(contest.notes),
        )


def rows(peak_tflops: float | None) -> dict[str, Callable[[Settings], Iterator[Line]]]:
    return {
        "gpt2": partial(
            language_model, "GPT-2 124M", workloads.gpt2_124m, "replicate", peak_tflops
        ),
        "llama-1b": partial(language_model, "Llama 1B", workloads.llama_1b, "shard", peak_tflops),
    }
