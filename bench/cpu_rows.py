"""The rows of the table on CPU, each with its target."""

import json
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import Any

import workloads
from contest import (
    ROUNDING,
    Contest,
    Line,
    Settings,
    check_losses,
    first_round_order,
    hold,
    peak_mib,
    step_seconds,
    wall_seconds,
    with_range,
)
from launch import HERE, WARM_UP_STEPS, Failure, Timing, output_of, time_lockstep, time_pytorch
from workloads import BATCH, LENGTH, MODEL, RANKS, Workload, prepare, write_job

PEERS = {"shard": "FSDP2", "replicate": "DDP", "tensor": "DTensor", "pipeline": "1F1B"}
SHARDED = {"shard": RANKS}
MICRO_BATCHES = 4
GROWTH = 10
LONG = 4096


def milliseconds(runs: list[Timing]) -> str:
    return f"{1000 * step_seconds(runs):.0f} ms"


def speed(model: str, axis: str, contest: Contest, target: float) -> Line:
    return throughput(f"{model}, `{axis}: {RANKS}` against {PEERS[axis]}", contest, target)


def throughput(work: str, contest: Contest, target: float) -> Line:
    faster, *slower = first_round_order(contest)
    gains = contest.gains(faster)
    return Line(
        work,
        milliseconds(contest.ours),
        f"{milliseconds(contest.theirs[faster])} {faster}"
        + "".join(f" ({milliseconds(contest.theirs[mode])} {mode})" for mode in slower),
        f"{with_range(gains)} the throughput",
        f"at least {target}×",
        median(gains) >= target,
        tuple(contest.notes),
    )


@cache
def main_contest(settings: Settings, axis: str) -> Contest:
    changes: dict[str, Any] = {"steps": settings.steps, "mesh": {axis: RANKS}}
    if axis == "pipeline":
        changes["cut"] = {"data": MICRO_BATCHES}
    return hold(settings, write_job(workloads.llama, settings.folder, axis, **changes), ROUNDING)


def main_model(axis: str, target: float, settings: Settings) -> Iterator[Line]:
    yield speed("Llama", axis, main_contest(settings, axis), target)


@cache
def default_contest(settings: Settings) -> Contest:
    job = write_job(workloads.llama, settings.folder, "default", steps=settings.steps, threads=None)
    return hold(settings, job, ROUNDING)


def default(settings: Settings) -> Iterator[Line]:
    work = "Llama with no `mesh` or `threads` against one process on all cores"
    yield throughput(work, default_contest(settings), 1.25)


def best(settings: Settings) -> Iterator[Line]:
    """Each side's fastest set-up. Those of the pipeline are left out, as it is slower on both."""
    target = 1.25
    contests = {
        (f"`{axis}: {RANKS}`", PEERS[axis]): main_contest(settings, axis)
        for axis in ("shard", "replicate", "tensor")
    } | {("no mesh", "one process"): default_contest(settings)}
    ours, mesh = min((step_seconds(one.ours), mesh) for (mesh, _), one in contests.items())
    theirs, peer = min(
        (step_seconds(one.theirs[mode]), f"{peer}, {mode}")
        for (_, peer), one in contests.items()
        for mode in first_round_order(one)[:1]
    )
    yield Line(
        "Llama, our best mesh against PyTorch's best",
        f"{1000 * ours:.0f} ms {mesh}",
        f"{1000 * theirs:.0f} ms {peer}",
        f"{theirs / ours:.2f}× the throughput",
        f"at least {target}×",
        theirs / ours >= target,
    )


def long_rows(settings: Settings) -> Iterator[Line]:
    """The sides draw different masks, so with dropout their losses agree only roughly."""
    _, base = prepare(workloads.llama, settings.folder)
    for dropout, tolerance in ((0.0, ROUNDING), (0.1, 0.02)):
        job = write_job(
            workloads.llama,
            settings.folder,
            f"long-{dropout}",
            model=base["model"] | {"config": {"attention_dropout": dropout}},
            data=base["data"] | {"sequence_length": LONG},
            batch_size=RANKS,
            steps=WARM_UP_STEPS + 2,
            mesh={"replicate": RANKS},
        )
        name = f"Llama at {LONG:,} tokens, attention dropout {dropout:g}"
        yield speed(name, "replicate", hold(settings, job, tolerance), 1.3)


def bf16(settings: Settings) -> Iterator[Line]:
    limit = 1.3
    jobs = [
        sharded_job(settings, workloads.llama, name, precision=name) for name in ("bf16", "fp32")
    ]
    narrow, wide = in_turns(settings, jobs)
    check_losses(narrow[0], wide[0], 0.01, "its run in fp32")
    costs = step_ratios(narrow, wide)
    yield Line(
        f"Llama in bf16 against fp32, `shard: {RANKS}`",
        milliseconds(narrow),
        f"{milliseconds(wide)} fp32",
        f"{with_range(costs)} the time",
        f"at most {limit}×",
        median(costs) <= limit,
    )


def product(_: Settings) -> Iterator[Line]:
    """The products of each kind of linear layer, for the tokens of one rank."""
    program, target = HERE.parent / "bazel-bin/bench/product", 0.85
    if not program.is_file():
        raise Failure(f"{program} is missing; build //bench:product")
    width, inner = MODEL["hidden_size"], MODEL["intermediate_size"]
    layers = (width, width, width, inner, inner, width, width, MODEL["vocab_size"])
    for line in output_of(program, *map(str, (BATCH * LENGTH // RANKS, *layers))).splitlines():
        rates = json.loads(line)
        share, gain = rates["ours"] / rates["peak"], rates["ours"] / rates["mkl"]
        yield Line(
            f"Matrix product, {rates['product']}",
            f"{rates['ours']:.0f} GFLOP/s",
            f"{rates['mkl']:.0f} MKL, {rates['peak']:.0f} FMA peak",
            f"{share:.0%} of the peak, {gain:.2f}× MKL",
            f"at least {target:.0%} and 1×",
            share >= target and gain >= 1,
        )


def sharded_job(settings: Settings, workload: Workload, name: str, **changes: Any) -> Path:
    usual = {"steps": settings.steps, "mesh": SHARDED}
    return write_job(workload, settings.folder, name, **usual | changes)


def fewer_steps(settings: Settings) -> int:
    """The slowest rows time half as many."""
    return (settings.steps + WARM_UP_STEPS + 1) // 2


def distilgpt2(settings: Settings) -> Iterator[Line]:
    workload, tolerance, plain_steps = workloads.distilgpt2, 0.1, 3
    model = prepare(workload, settings.folder)[1]["model"] | {
        "config": {f"{place}_pdrop": 0.0 for place in ("attn", "embd", "resid")}
    }
    plain = sharded_job(settings, workload, "no-dropout", model=model, steps=plain_steps)
    ours = time_lockstep(settings.lockstep, plain)
    check_losses(ours, time_pytorch(plain, "eager"), ROUNDING, "PyTorch without dropout")

    job = sharded_job(settings, workload, "shard", steps=fewer_steps(settings))
    contest = hold(settings, job, tolerance)
    contest.notes.append(
        f"The sides draw different dropout masks, so each timed loss need only agree within "
        f"{tolerance:.0%}. {plain_steps} further steps without dropout agree within {ROUNDING:g}."
    )
    yield speed("distilgpt2", "shard", contest, 1.25)


def regnet(settings: Settings) -> Iterator[Line]:
    tolerance = 0.02
    contest = hold(settings, sharded_job(settings, workloads.regnet, "shard"), tolerance)
    contest.notes.append(
        f"Its training amplifies rounding, so each loss need only agree within {tolerance:.0%}."
    )
    yield speed("RegNetY-400MF", "shard", contest, 1.25)


def vit(settings: Settings) -> Iterator[Line]:
    contest = hold(settings, sharded_job(settings, workloads.vit, "shard"), ROUNDING)
    yield speed("Exported ViT-Ti/16", "shard", contest, 1.25)


def memory(settings: Settings) -> Iterator[Line]:
    """Against the leaner mode, since a compiled rank also holds the compiler."""
    target = 0.6
    for axis in ("shard", "replicate"):
        contest = main_contest(settings, axis)
        ours = peak_mib(contest.ours)
        theirs, mode = min((peak_mib(runs), mode) for mode, runs in contest.theirs.items())
        yield Line(
            f"Peak resident memory a rank, `{axis}: {RANKS}` against {PEERS[axis]}",
            f"{ours:.0f} MiB",
            f"{theirs:.0f} MiB {mode}",
            f"{ours / theirs:.2f}× the memory",
            f"at most {target}×",
            ours / theirs <= target,
        )


def start(settings: Settings) -> Iterator[Line]:
    """Against eager PyTorch, since compiling only delays the first step."""
    job = sharded_job(settings, workloads.llama, "start", steps=1)
    ours, theirs = [], []
    for _ in range(settings.repeats):
        ours.append(time_lockstep(settings.lockstep, job))
        theirs.append(time_pytorch(job, "eager"))
        check_losses(ours[-1], theirs[-1], ROUNDING, "PyTorch")
    shares = [a.wall_seconds / b.wall_seconds for a, b in zip(ours, theirs, strict=True)]
    yield Line(
        "`lockstep run` of one step against `torchrun` to the end of its first",
        f"{wall_seconds(ours):.2f} s",
        f"{wall_seconds(theirs):.2f} s eager",
        f"{with_range(shares)} the time",
        "at most a third",
        median(shares) <= 1 / 3,
    )


def in_turns(settings: Settings, jobs: list[Path]) -> list[list[Timing]]:
    """Each job's runs in Lockstep. Every round begins one job further on."""
    runs: list[list[Timing]] = [[] for _ in jobs]
    for repeat in range(settings.repeats):
        for turn in range(len(jobs)):
            index = (repeat + turn) % len(jobs)
            runs[index].append(time_lockstep(settings.lockstep, jobs[index]))
    return runs


def step_ratios(runs: list[Timing], bases: list[Timing]) -> list[float]:
    return [run.step_seconds / base.step_seconds for run, base in zip(runs, bases, strict=True)]


def reduction(settings: Settings) -> Iterator[Line]:
    allowance = 0.03
    jobs = [
        sharded_job(settings, workloads.llama, kind, reduction=kind)
        for kind in ("ordered", "native", "native")
    ]
    ordered, native, again = in_turns(settings, jobs)
    check_losses(ordered[0], native[0], ROUNDING, "its native reduction")
    costs, noise = step_ratios(ordered, native), step_ratios(again, native)
    spread = max(abs(ratio - 1) for ratio in noise)
    yield Line(
        f"`reduction: ordered` against `native`, `shard: {RANKS}`",
        milliseconds(ordered),
        f"{milliseconds(native)} native",
        f"{with_range(costs)} the time; native against itself {with_range(noise)}",
        f"at most {1 + allowance}×, or within native's spread of {spread:.1%}",
        median(costs) <= 1 + max(allowance, spread),
    )


def growth(settings: Settings) -> Iterator[Line]:
    steps = fewer_steps(settings)
    data = prepare(workloads.growing, settings.folder)[1]["data"]
    deeper = MODEL | {"num_hidden_layers": GROWTH * MODEL["num_hidden_layers"]}
    changes: dict[str, dict[str, Any]] = {
        "small": {},
        "layers": {"model": {"llama": deeper}},
        "steps": {"steps": GROWTH * steps},
        "data": {"data": data | {"tokens": "more-tokens.npy"}},
    }
    jobs = [
        sharded_job(settings, workloads.growing, name, **{"steps": steps} | change)
        for name, change in changes.items()
    ]
    small, *larger = in_turns(settings, jobs)

    def figures(runs: list[Timing]) -> str:
        return f"{wall_seconds(runs):.1f} s, {milliseconds(runs)} a step, {peak_mib(runs):.0f} MiB"

    for name, runs in zip(list(changes)[1:], larger, strict=True):
        ratios = [of(runs) / of(small) for of in (wall_seconds, step_seconds, peak_mib)]
        yield Line(
            f"{GROWTH} times the {name}",
            figures(runs),
            figures(small),
            "{:.2f}× the run, {:.2f}× the step, {:.2f}× the memory".format(*ratios),
            f"each at most {GROWTH}×",
            max(ratios) <= GROWTH,
        )


ROWS: dict[str, Callable[[Settings], Iterator[Line]]] = {
    "shard": partial(main_model, "shard", 1.8),
    "replicate": partial(main_model, "replicate", 1.25),
    "tensor": partial(main_model, "tensor", 1.25),
    "pipeline": partial(main_model, "pipeline", 1.25),
} | {
    row.__name__: row
    for row in (
        default,
        best,
        long_rows,
        bf16,
        product,
        distilgpt2,
        regnet,
        vit,
        memory,
        start,
        reduction,
        growth,
    )
}
