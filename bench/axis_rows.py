"""The rows of the table for the expert and the context axis, on CPU."""

from collections.abc import Iterator
from statistics import median
from typing import Any

import workloads
from contest import ROUNDING, Line, Settings, check_losses, step_seconds, with_range
from cpu_rows import in_turns, milliseconds, step_ratios
from launch import WARM_UP_STEPS, Timing, time_lockstep, time_pytorch
from workloads import RANKS, prepare, write_job

LONG = 8192
PEERS: dict[str, dict[str, Any]] = {
    "one process": {"threads": None},
    "DDP": {"mesh": {"replicate": RANKS}},
    "FSDP2": {"mesh": {"shard": RANKS}},
}


def experts(settings: Settings) -> Iterator[Line]:
    """The first round tries each of PyTorch's set-ups, and the others only the fastest."""
    target, workload = 2, workloads.qwen3_moe
    model = prepare(workload, settings.folder)[1]["model"]
    job = write_job(
        workload, settings.folder, "expert", steps=settings.steps, mesh={"expert": RANKS}
    )
    set_ups = {}
    for kernel in ("grouped_mm", "eager"):
        chosen = {"model": model | {"config": {"experts_implementation": kernel}}}
        for peer, changes in PEERS.items():
            path = write_job(
                workload,
                settings.folder,
                f"{peer}-{kernel}",
                steps=settings.steps,
                **changes,
                **chosen,
            )
            for mode in ["eager"] if settings.eager_only else ["eager", "compiled"]:
                set_ups[f"{peer}, {mode}, `{kernel}` experts"] = path, mode
    ours: list[Timing] = []
    theirs: dict[str, list[Timing]] = {name: [] for name in set_ups}
    names = list(set_ups)
    for _ in range(settings.repeats):
        ours.append(time_lockstep(settings.lockstep, job))
        for name in names:
            theirs[name].append(time_pytorch(*set_ups[name]))
            # Rounding flips the routing of a few tokens.
            check_losses(ours[-1], theirs[name][-1], 10 * ROUNDING, name)
        names = [min(names, key=lambda name: step_seconds(theirs[name]))]
    fastest = theirs.pop(names[0])
    gains = step_ratios(fastest, ours)
    yield Line(
        f"Qwen3-MoE, `expert: {RANKS}` against PyTorch's best",
        milliseconds(ours),
        f"{milliseconds(fastest)} {names[0]}",
        f"{with_range(gains)} the throughput",
        f"at least {target}×",
        median(gains) >= target,
        ("; ".join(f"{name}: {milliseconds(runs)}" for name, runs in theirs.items()),),
    )


def context(settings: Settings) -> Iterator[Line]:
    target = 1.7
    data = prepare(workloads.llama, settings.folder)[1]["data"] | {"sequence_length": LONG}
    usual = {"data": data, "batch_size": 1, "steps": WARM_UP_STEPS + 3}
    jobs = [
        write_job(
            workloads.llama, settings.folder, f"context-{ranks}", **usual, mesh={"context": ranks}
        )
        for ranks in (RANKS, 1)
    ]
    cut, whole = in_turns(settings, jobs)
    check_losses(cut[0], whole[0], ROUNDING, "its run on one rank")
    gains = step_ratios(whole, cut)
    yield Line(
        f"Llama at {LONG:,} tokens, `context: {RANKS}` against one rank of one thread",
        milliseconds(cut),
        f"{milliseconds(whole)} one rank",
        f"{with_range(gains)} the throughput",
        f"at least {target}×",
        median(gains) >= target,
    )


ROWS = {row.__name__: row for row in (experts, context)}
