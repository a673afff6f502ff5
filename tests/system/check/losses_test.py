"""How `lockstep check` reads losses and updates that are written in less common ways."""

import pytest
from check_cases import check, launcher, write_script
from harness import sweep

START = """
    import lockstep, os, torch
    from torch import nn
    from torch.nn import functional as F
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(5, 9), nn.GELU(), nn.Linear(9, 4))
    opt = torch.optim.AdamW(net.parameters(), 1e-2)
    class Fused(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: (ctx.save_for_backward(x), x.square().sum())[1])
        backward = staticmethod(lambda ctx, g: 2 * g * ctx.saved_tensors[0])
"""
# Each step has micro-batches of 3 and 5 rows.
LOOP = """
    for step in range(20):
        batches = [(torch.randn(n, 5), torch.randint(4, (n,)), torch.rand(n)) for n in (3, 5)]
        weight = sum(w.sum() for _, _, w in batches)
        for x, y, w in batches:
            share = len(x) / 8
            ({loss}).backward()
        {after}
        opt.step()
        opt.zero_grad()
"""
EACH = "F.cross_entropy(net(x), y, reduction='none')"
MEAN = "F.cross_entropy(net(x), y)"

# The set-up, the loss and the line before the step; then the verdict, and words of its reason or
# explanation.
CASES = {
    "a sum over all": ("", f"{EACH}.sum()", "", "EQUIVALENT", "summed"),
    "a sum by the samples": ("", f"{EACH}.sum() / 8", "", "EQUIVALENT", "averaged"),
    "a mean over rows first": ("", "net(x).square().mean(0).sum() * share", "", "EQUIVALENT", ""),
    "a spelled factor": ("", f"10 * {MEAN} * share", "", "EQUIVALENT", "times 10"),
    "in bits": ("ln2 = 0.6931", f"{EACH}.sum() / 8 / ln2", "", "EQUIVALENT", "times 1.44"),
    "two terms": (
        "a = 0.25",
        f"(a * {MEAN} + (1 - a) * net(x).abs().mean()) * share",
        "",
        "EQUIVALENT",
        "further terms",
    ),
    "a second term as a mean of means": (
        "",
        f"{MEAN} * share + 0.1 * net(x).square().mean()",
        "",
        "DIVERGED",
        "main term of the loss is right",
    ),
    "a penalty on the weights": (
        "",
        f"({MEAN} + 1e-2 * sum(p.square().sum() for p in net.parameters())) * share",
        "",
        "EQUIVALENT",
        "",
    ),
    "a loose parameter": (
        "t = nn.Parameter(torch.tensor(2.0)); opt.add_param_group({'params': [t]})",
        "F.cross_entropy(net(x) * t, y) * share",
        "",
        "EQUIVALENT",
        "",
    ),
    "a forward called by name": (
        "",
        "F.cross_entropy(net.forward(x).mul_(2), y) * share",
        "",
        "EQUIVALENT",
        "",
    ),
    "noise outside the model": (
        "",
        "F.cross_entropy((z := net(x)) + torch.randn_like(z) * z.exp(), y) * share",
        "",
        "EQUIVALENT",
        "",
    ),
    "a root of each mean": ("", f"{MEAN}.sqrt() * share", "", "DIVERGED", "off by these factors"),
    "weighted samples": ("", f"({EACH} * w).sum() / weight", "", "INCONCLUSIVE", "counted("),
    "weighted samples, counted": (
        "",
        f"lockstep.counted(({EACH} * w).sum(), w.sum()) / weight",
        "",
        "EQUIVALENT",
        "",
    ),
    "weighted samples, counted, as a mean of means": (
        "",
        f"lockstep.counted(({EACH} * w).sum(), w.sum()) / w.sum() / 2",
        "",
        "DIVERGED",
        "mean of means",
    ),
    "a fused loss": ("", "Fused.apply(net(x)) / 8", "", "INCONCLUSIVE", "lockstep.counted"),
    "a fused loss, counted": (
        "",
        "lockstep.counted(Fused.apply(net(x)), len(x)) / 8",
        "",
        "EQUIVALENT",
        "",
    ),
    "a contrastive loss": (
        "",
        "F.cross_entropy(net(x) @ net(-x).T, torch.arange(len(x))) * share",
        "",
        "INCONCLUSIVE",
        "relates samples",
    ),
    "a fault of one part in 10,000": (
        "",
        f"{MEAN} * share",
        "net[0].weight.grad[:4] *= 1.0002",
        "DIVERGED",
        "1 gradient of 4",
    ),
    "one tensor reduced twice": (
        "",
        f"{MEAN} * share",
        "net[0].bias.grad *= 2",
        "DIVERGED",
        "0.bias are 2 times",
    ),
    "a tensor outside the optimizer": (
        "opt = torch.optim.AdamW(net[2].parameters())",
        f"{MEAN} * share",
        "",
        "INCONCLUSIVE",
        "No optimizer has 0.weight, 0.bias",
    ),
    "a decay by hand": (
        "",
        f"{MEAN} * share",
        "net[0].bias.data *= 1 if step < 3 else 0.9",
        "INCONCLUSIVE",
        "",
    ),
    "a second forward for the accuracy": (
        "",
        f"[{MEAN}, net(x).argmax(1)][0] * share",
        "",
        "EQUIVALENT",
        "",
    ),
    "a clip of a generator that is used up": (
        "once = net.parameters()",
        f"{MEAN} * share",
        "nn.utils.clip_grad_norm_(once, 0.05)",
        "DIVERGED",
        "used up",
    ),
    "a resumed optimizer": (
        "for p in net.parameters():\n"
        "    moments = {name: torch.rand_like(p) for name in ('exp_avg', 'exp_avg_sq')}\n"
        "    opt.state[p] = {'step': torch.tensor(40.0), **moments}",
        f"{MEAN} * share",
        "",
        "EQUIVALENT",
        "",
    ),
    "a sparse gradient": (
        "net = nn.Embedding(4, 4, sparse=True); opt = torch.optim.SGD(net.parameters(), 0.1)",
        "F.cross_entropy(net(y), y) * share",
        "",
        "EQUIVALENT",
        "",
    ),
}


@pytest.mark.parametrize("name", sweep(list(CASES), ["weighted samples, counted"]))
def test_a_way_to_write_a_step(cli, name):
    setup, loss, after, verdict, words = CASES[name]
    command = write_script(cli, START, setup, LOOP.format(loss=loss, after=after))
    script = check(cli, command, code=int(verdict != "EQUIVALENT"))["runs"][1]
    assert script["verdict"] == verdict
    assert words in script["verdict_reason"] + str(script.get("first_difference"))


# Each step has `n` equal micro-batches, whose loss has the two terms `a` and `b`.
EVEN_LOOP = """
    n, half, most, ten = {batches}, 0.5, 0.7, 10
    for step in range(20):
        for k in range(n):
            x, y = torch.randn(4, 5), torch.randint(4, (4,))
            z, mix = net(x), torch.rand(())
            a = F.cross_entropy(z, y)
            b = F.mse_loss(z, x[:, :4])
            ({loss}).backward()
        opt.step()
        opt.zero_grad()
"""
# By the number of micro-batches and the loss: the verdict, and words of the result.
TWO_TERMS = {
    (2, "(half * a + half * b) / n"): ("EQUIVALENT", "0.5 times mse_loss"),
    (4, "most * a / n + b / n"): ("EQUIVALENT", "1 times mse_loss"),
    (4, "(mix * a + (1 - mix) * F.cross_entropy(z, y.flip(0))) / n"): ("EQUIVALENT", ""),
    (4, "(a + (step * n + k) / 100 * b) / n"): ("EQUIVALENT", ""),
    (4, "(a if k % 2 else b) / n"): ("EQUIVALENT", ""),
    (4, "F.cross_entropy(z, y, reduction='sum') / 16 + most * b"): ("EQUIVALENT", "should it be"),
    (4, "ten * z.abs().mean() / n"): ("EQUIVALENT", "times 10"),
    (4, "n * z.abs().mean() / n"): ("DIVERGED", "is 4 times"),
    (2, "half * a + half * b"): ("INCONCLUSIVE", "stands for the division by 2"),
    (2, "half * a / n + half * b"): ("INCONCLUSIVE", "has the weight 1 "),
    (4, "a / n + b"): ("DIVERGED", "has the weight 4 "),
    (4, "most * a + (1 - most) * b"): ("DIVERGED", "is 4 times"),
    (4, "(most * a + (1 - most) * b) / n / n"): ("DIVERGED", "divided twice"),
    (4, "mix * a + (1 - mix) * b"): ("DIVERGED", "is 4 times"),
}


@pytest.mark.full
@pytest.mark.parametrize(("batches", "loss"), TWO_TERMS)
def test_the_weights_of_two_terms(cli, batches, loss):
    verdict, words = TWO_TERMS[batches, loss]
    command = write_script(cli, START, EVEN_LOOP.format(batches=batches, loss=loss))
    job = check(cli, command, code=int(verdict != "EQUIVALENT"))
    assert job["verdict"] == verdict
    assert words in str(job)
    assert ("warnings" in job) == (words == "should it be")


@pytest.mark.full
def test_rounding_in_a_tensor_of_one_element_is_no_fault(cli):
    """The bias cancels in a reward model's main term, and any error in it has weights that fit."""
    source = """
        net[2] = nn.Linear(9, 1)
        opt = torch.optim.AdamW(net.parameters(), 1e-2)
        while True:
            for x in torch.randn(3, 4, 5):
                better, worse = net(x), net(x.flip(1))
                loss = -F.logsigmoid(better - worse).mean() + 0.01 * (better + worse).pow(2).mean()
                (loss / 3).backward()
            opt.step()
            opt.zero_grad()
    """
    assert check(cli, write_script(cli, START, source), "--steps=40")["verdict"] == "EQUIVALENT"


@pytest.mark.full
@pytest.mark.parametrize(("weight", "verdict"), [("n / 8", "EQUIVALENT"), ("0.5", "INCONCLUSIVE")])
def test_one_backward_for_all_micro_batches(cli, weight, verdict):
    source = f"""
        while True:
            total = 0
            for n in (3, 5):
                mean = F.cross_entropy(net(torch.randn(n, 5)), torch.randint(4, (n,)))
                total = total + {weight} * mean
            total.backward()
            opt.step()
            opt.zero_grad()
    """
    job = check(cli, write_script(cli, START, source), code=int(verdict != "EQUIVALENT"))
    assert job["verdict"] == verdict
    assert ("3 to 5 targets" in str(job)) == (verdict == "INCONCLUSIVE")


@pytest.mark.full
@pytest.mark.parametrize("clears", [True, False])
def test_the_backward_of_an_adversarial_attack(cli, clears):
    source = f"""
        while True:
            x, y = torch.randn(4, 5, requires_grad=True), torch.randint(4, (4,))
            F.cross_entropy(net(x), y).backward()
            if {clears}:
                opt.zero_grad()
            F.cross_entropy(net(x.detach() + 0.1 * x.grad.sign()), y).backward()
            opt.step()
            opt.zero_grad()
    """
    job = check(cli, write_script(cli, START, source))
    assert job["verdict"] == "EQUIVALENT"
    assert ("call zero_grad after it" in str(job.get("warnings"))) == (not clears)


@pytest.mark.full
def test_a_gan_with_two_optimizers(cli):
    gan = """
        judge = nn.Sequential(nn.Linear(4, 6), nn.LeakyReLU(), nn.Linear(6, 1))
        judge_opt = torch.optim.RMSprop(judge.parameters())
        criterion, ones = nn.BCEWithLogitsLoss(), torch.ones(6, 1)
        while True:
            judge_opt.zero_grad()
            criterion(judge(torch.rand(6, 4)), ones).backward()
            fake = net(torch.randn(6, 5))
            criterion(judge(fake.detach()), 0 * ones).backward()
            judge_opt.step()
            opt.zero_grad()
            criterion(judge(fake), ones).backward()
            opt.step()
    """
    assert check(cli, write_script(cli, START, gan))["verdict"] == "EQUIVALENT"
    # The generator's backward leaves gradients in the judge too.
    uncleared = write_script(cli, START, gan.replace("judge_opt.zero_grad()", "pass"))
    found = check(cli, uncleared, code=1)["runs"][1]["first_difference"]
    assert (found["step"], found["pattern"]) == (3, "NOT_CLEARED")


@pytest.mark.full
@pytest.mark.parametrize(
    ("source", "words"),
    [
        (
            "opt = torch.optim.LBFGS(net.parameters())\n"
            "def closure():\n"
            "    opt.zero_grad(); loss = net(torch.ones(2, 5)).square().mean(); loss.backward()\n"
            "    return loss\n"
            "opt.step(closure)",
            "LBFGS takes several gradients",
        ),
        ("net[0].bias.grad = torch.ones(9); opt.step()", "no `backward` has made"),
        ("net(torch.ones(2, 5)).backward(torch.ones(2, 4))", "something else than one loss"),
        (
            "import torch.distributed.nn as d; torch.distributed.init_process_group('gloo')\n"
            "d.all_reduce(net(torch.ones(2, 5))).mean().backward(); opt.step()",
            "exchanges tensors between ranks",
        ),
    ],
)
def test_what_cannot_be_judged_is_named(cli, source, words):
    write_script(cli, START, source)
    script = check(cli, [*launcher(2), "train.py"], code=1)["runs"][1]
    assert script["verdict"] == "INCONCLUSIVE"
    assert words in script["verdict_reason"]


@pytest.mark.full
def test_a_whole_step_under_torch_compile(cli):
    source = """
        @torch.compile(backend="aot_eager")
        def step(x, y):
            F.cross_entropy(net(x), y).backward()
            opt.step()
            opt.zero_grad()
        while True:
            step(torch.randn(3, 5), torch.randint(4, (3,)))
    """
    script = check(cli, write_script(cli, START, source))["runs"][1]
    assert script["verdict"] == "EQUIVALENT"
    assert "torch.compile" in script["verdict_reason"]
