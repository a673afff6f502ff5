"""Makes the engine's validation of a traced program do what the model's own eval mode does."""

import contextlib
import inspect
import re
from collections.abc import Callable, Iterator

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node

from lockstep._export.noise import find_noise, is_draw, name_of
from lockstep._export.refusal import is_users_file

DIFFERENCE = (
    "the archive holds the code of training mode, with only dropout, noise and batch norm "
    "switched. The model's own eval mode differs from that"
)
# These change no value, or none in eval mode.
_IDLE = "_assert_tensor_metadata alias clone contiguous dropout feature_dropout sym_size to"
_READS_ONLY_SIZES = re.compile(r"sym_size|new_.*|.*_like")
# A line that reads the mode for these reasons changes nothing that the engine does not switch.
_HARMLESS_READ = re.compile(r"dropout|checkpointing|use_cache|training=self\.training")
# Transformers' base classes read it too, for their checkpointing and loading.
_FRAMEWORK = re.compile(r"transformers\.(?!models\.)")


def _nodes(program: ExportedProgram) -> Iterator[Node]:
    for module in program.graph_module.modules():
        yield from module.graph.nodes


def _module_of(node: Node) -> str:
    *_, (path, _) = node.meta.get("nn_module_stack", {"": ("", "")}).values()
    return str(path)


def _site(node: Node) -> tuple[str, str, str]:
    """Identifies a call in two traces of one model."""
    return _module_of(node), node.meta.get("stack_trace", ""), name_of(node)


def _calls_on_activations(program: ExportedProgram) -> list[Node]:
    """Lists the calls that the loss depends on, and that depend on a parameter."""
    nodes = list(program.graph.nodes)
    specs = zip(nodes, program.graph_signature.input_specs, strict=False)
    learnt = {node for node, spec in specs if spec.kind == InputKind.PARAMETER}
    for node in nodes:
        if not _READS_ONLY_SIZES.fullmatch(name_of(node)) and not learnt.isdisjoint(
            node.all_input_nodes
        ):
            learnt.add(node)
    needed = {nodes[-1]}
    for node in reversed(nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    found = learnt & needed
    return [node for node in nodes if node in found and name_of(node) not in ["", *_IDLE.split()]]


def _branches_on_mode(model: torch.nn.Module) -> bool:
    """Whether the source of a module's class reads `training` other than for dropout."""
    kinds = {kind for module in model.modules() for kind in type(module).__mro__}
    kinds = {kind for kind in kinds if not _FRAMEWORK.match(kind.__module__)}
    for function in (one for kind in kinds for one in vars(kind).values()):
        code = (
            getattr(inspect.unwrap(function), "__code__", None)
            if inspect.isfunction(function)
            else None
        )
        if code is None or "training" not in code.co_names or not is_users_file(code.co_filename):
            continue
        try:
            lines = inspect.getsourcelines(code)[0]
        except OSError:
            return True
        if any(".training" in line and not _HARMLESS_READ.search(line) for line in lines):
            return True
    return False


@contextlib.contextmanager
def _in_eval_mode(model: torch.nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        for module, is_training in modes.items():
            module.training = is_training


def follow_eval_mode(
    model: torch.nn.Module,
    program: ExportedProgram,
    trace_again: Callable[[], ExportedProgram],
    compares_code: bool,
) -> dict[str, object]:
    """Rewrites the noise that a trace in eval mode lacks, and returns notes for the archive.

    With `compares_code`, the notes say if the two traces differ otherwise. That is for a model
    whose losses cannot be compared, as it has no weights.
    """
    draws = [node for node in _nodes(program) if is_draw(node)]
    if not draws and not (compares_code and _branches_on_mode(model)):
        return {}
    try:
        with _in_eval_mode(model):
            resting = trace_again()
    except Exception:  # The model need not work in eval mode at all.
        return {"eval_difference": f"{DIFFERENCE}, perhaps: it cannot be traced"}
    resting_sites = {_site(node) for node in _nodes(resting)}
    noises = [
        noise for draw in draws if _site(draw) not in resting_sites and (noise := find_noise(draw))
    ]
    notes: dict[str, object] = {}
    if len(noises) == len(draws) and any(noise.keeps_draw for noise in noises):
        notes["eval_ignores_draws"] = True
    if compares_code:
        applying = {node for noise in noises for node in noise.nodes}
        own = {_site(node) for node in _calls_on_activations(program) if node not in applying}
        if others := own ^ {_site(node) for node in _calls_on_activations(resting)}:
            module, _, name = min(others)
            notes["eval_difference"] = (
                f"{DIFFERENCE}: only one mode calls {name} in {module or 'the model'}"
            )
    for noise in noises:
        noise.rewrite()
    for module in program.graph_module.modules() if noises else []:
        module.recompile()
    return notes
