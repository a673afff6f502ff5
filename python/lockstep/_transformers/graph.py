"""Traces a class of Transformers with its loss, and saves the graph."""

import contextlib
import functools
import inspect
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.nn import functional as F

from lockstep._errors import PreparationError, listed, summary
from lockstep._export import archive, weightless
from lockstep._export.compare import Batch
from lockstep._export.eval_mode import follow_eval_mode
from lockstep._export.refusal import ExportError
from lockstep._export.trace import trace
from lockstep._transformers import documents, initial, layers, repeats
from lockstep._transformers import request as requests
from lockstep._transformers.attention import Attention
from lockstep._transformers.joins import join_filled_tensors
from lockstep._transformers.model import (
    BuiltModel,
    build,
    exported_config,
    most_positions,
    tensor_plan,
)
from lockstep._transformers.request import GraphRequest

# A layer takes 50 to 600 operators. Far more means a Python loop over the tokens.
_MOST_CALLS_PER_LAYER = 3000


class Exported(NamedTuple):
    # Which of "length" and "weights" the graph depends on, besides the request.
    depends_on: list[str]
    # A classifier's labels, in the order of its logits.
    labels: list[str]


class _Refusal(ExportError):
    """Is worded for the user of a class. Other errors of a trace also advise the class's author."""


class _CallLimit(torch.overrides.TorchFunctionMode):
    """Ends a trace that unrolls a long loop, which would take hours and give a slow graph."""

    _left = _MOST_CALLS_PER_LAYER

    def reset(self) -> None:
        self._left = _MOST_CALLS_PER_LAYER

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self._left -= isinstance(result, torch.Tensor)
        if self._left < 0:
            raise _Refusal(
                "its Python code loops over the tokens, so its graph would grow with their number. "
                "Lockstep has no operator for this kind of layer, and takes only short samples"
            )
        return result


def _next_token_loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    targets = F.pad(labels, (-1, 1), value=-100)
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def _language_loss(model: Any, inputs: dict[str, Any], labels: torch.Tensor) -> torch.Tensor:
    """Returns the loss of the next token, with any terms that the class adds to its own."""
    is_used = False

    def loss_function(logits: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        nonlocal is_used
        is_used = str(logits.shape[:2]) == str(labels.shape)
        return _next_token_loss(logits, labels) if is_used else logits.sum()

    model.loss_function = loss_function
    # A class that does not call that function may expect its labels to be shifted already.
    asks = "loss_function" in inspect.getsource(inspect.unwrap(type(model).forward))
    output = model(
        **inputs, **({"labels": labels} if asks else {}), use_cache=False, return_dict=True
    )
    return output.loss if is_used else _next_token_loss(output.logits, labels)


def _is_set_to_see_ahead(config: Any) -> bool:
    """Covers the classes that make such a mask themselves, and not with Transformers' functions."""
    settings = config.to_dict()
    return (
        config.model_type == "cpmant"
        or settings.get("causal") is False
        or settings.get("attn_type") == "bi"
        or settings.get("use_bidirectional_attention") in (True, "all")
    )


def _loss(model: Any, task: str, batch: Batch) -> torch.Tensor:
    first, *others = batch.values()
    for other in others:
        for size, wanted in zip(other.shape, first.shape, strict=False):
            torch._check(size == wanted)
    inputs = {name: tensor for name, tensor in batch.items() if name != "labels"}
    attention = Attention(batch.get("attention_mask"), batch.get("position_ids"))
    limit = _CallLimit()
    with attention.replacing(), repeats.repeating(model, limit.reset), limit:
        if task != requests.CAUSAL_LM:
            cache = (
                {"use_cache": False} if hasattr(model.config.get_text_config(), "use_cache") else {}
            )
            return F.cross_entropy(
                model(**inputs, **cache, return_dict=True).logits, batch["labels"]
            )
        loss = _language_loss(model, inputs, batch["labels"])
    if attention.sees_ahead or _is_set_to_see_ahead(model.config.get_text_config()):
        raise _Refusal(
            "its tokens see later ones, so it would read the token that it is to predict; give it "
            "labels to classify, or make it causal if its config can, as BERT's is_decoder does"
        )
    return loss


def _example(model: Any, request: GraphRequest, length: int) -> dict[str, torch.Tensor]:
    labels = torch.zeros(2, dtype=torch.long)
    if request.task == requests.IMAGE_CLASSIFICATION:
        size = request.image_size or getattr(model.config, "image_size", 224)
        channels = getattr(model.config, "num_channels", 3)
        return {"pixel_values": torch.zeros(2, channels, size, size), "labels": labels}
    accepted = inspect.signature(model.forward).parameters
    if request.packs and "position_ids" not in accepted:
        raise PreparationError(
            f"{type(model).__name__} takes no position_ids, so it cannot keep packed samples "
            "apart; remove data.packing"
        )
    for name in request.further_inputs:
        if name not in accepted or (name == "position_ids" and request.task != requests.CAUSAL_LM):
            raise PreparationError(
                f"{type(model).__name__} takes no {name}; remove it from the data"
            )
    tokens = torch.zeros(2, length, dtype=torch.long)
    example = dict.fromkeys(
        ["input_ids", "labels", "attention_mask", *request.further_inputs], tokens
    )
    return example if request.task == requests.CAUSAL_LM else example | {"labels": labels}


def _holds_for_any_length(program: torch.export.ExportedProgram) -> bool:
    """Whether the trace has relied on nothing about the length but that it is 2 or more."""
    tokens = next(
        node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs
    )
    rows, length = tokens.meta["val"].shape
    if not isinstance(length, torch.SymInt) or not length.node.expr.is_symbol:
        return False
    shapes, symbol = length.node.shape_env, length.node.expr
    guards = [shapes.simplify(guard.expr) for guard in shapes.guards]
    guards = [guard.subs(rows.node.expr, 2) for guard in guards if symbol in guard.free_symbols]
    # PyTorch asks whether a convolution fits 32-bit indices only to choose its kernel.
    guards = [guard for guard in guards if not guard.has(2**31 - 1)]
    tried = [*range(2, 10), *(2**power + odd for power in range(4, 25) for odd in (0, 1))]
    return all(guard.subs(symbol, size) == True for guard in guards for size in tried)  # noqa: E712


def _check_initial_values(built: BuiltModel, rules: dict[str, Any], request: GraphRequest) -> None:
    model, first = built.model, weightless.first_names(built.model)
    loadable = set() if request.starts_at_random else model.state_dict().keys() - built.fresh
    unknown = [
        name
        for name, tensor in weightless.named_tensors(model)
        if tensor.is_meta and name == first[name] and name not in rules and name not in loadable
    ]
    if unknown:
        raise PreparationError(
            f"Lockstep cannot repeat how Transformers initialises {listed(unknown)}; make the "
            "model in Python, and start from the folder that save_pretrained writes"
        )


def _class_notes(built: BuiltModel, request: GraphRequest) -> dict[str, Any]:
    model = built.model
    config, text = model.config, model.config.get_text_config()
    ends = getattr(text, "eos_token_id", None)
    is_classifier = request.task != requests.CAUSAL_LM
    notes = {
        "task": request.task,
        "overrides": request.overrides,
        "config_sha256": request.config_sha256,
        "config": exported_config(built, request.task),
        "labels": [config.id2label[n] for n in range(config.num_labels if is_classifier else 0)],
        "end_token": (ends or [None])[0] if isinstance(ends, list) else ends,
        "pad_token": getattr(text, "pad_token_id", None),
        "tensor_plan": tensor_plan(model),
        "file_tensors": built.file_tensors,
        "fresh": sorted(built.fresh),
        "unused": sorted(built.unused),
        "warnings": built.warnings,
    }
    if request.task != requests.IMAGE_CLASSIFICATION:
        notes["vocabulary"] = getattr(
            model.get_input_embeddings(), "num_embeddings", text.vocab_size
        )
    return notes


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Drops the libraries' advice on speed and on their interfaces, which a job cannot follow."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)


def _trace(
    model: Any, task: str, example: Batch, has_fixed_length: bool
) -> tuple[torch.export.ExportedProgram, bool]:
    """Returns the program, and whether it holds only for the example's length."""
    forward = functools.partial(_loss, model, task)
    dims = {name: {1: torch.export.Dim.AUTO} for name, one in example.items() if one.dim() == 2}
    with layers.replacing(model):
        if not has_fixed_length:
            program = trace(model, forward, example, dims)
            has_fixed_length = bool(dims) and not _holds_for_any_length(program)
        if has_fixed_length:
            # With a constant length, the graph is simpler and its sizes are exact.
            program = trace(model, forward, example, {})
    join_filled_tensors(program)
    return program, has_fixed_length


def _export(request: GraphRequest, weight_files: list[Path], length: int, path: Path) -> Exported:
    built = build(request, weight_files)
    model = built.model
    notes = _class_notes(built, request)
    rules = initial.initialise(model)
    _check_initial_values(built, rules, request)
    example = _example(model, request, length)
    has_text, has_positions = "input_ids" in example, "position_ids" in example
    most = most_positions(model) if has_text else None
    if most is not None and length > most:
        raise PreparationError(f"it has positions for {most} tokens, and a sample has {length}")
    has_fixed_length = layers.settle_rotary_tables(model, length, has_positions)
    weightless.make_fake(model)
    program, has_fixed_length = _trace(model, request.task, example, has_fixed_length)
    if has_positions and (mixing := documents.find_mixing(program)):
        if request.packs:
            raise PreparationError(
                f"it cannot keep packed samples apart, because of {mixing}; remove data.packing"
            )
        raise PreparationError(
            f"it cannot keep the documents of a sample apart, because of {mixing}; remove "
            "position_ids from the data, and give each document a sample"
        )
    eval_notes = follow_eval_mode(
        model,
        program,
        lambda: _trace(model, request.task, example, has_fixed_length)[0],
        compares_code=True,
    )
    notes["lengths"] = [length, length] if has_fixed_length else [2, most]
    absent = {
        name: one | rules.get(name, {}) for name, one in weightless.absent_notes(model).items()
    }
    # PyTorch makes a canonical copy of the graph and drops it, in a third of the export's time.
    with mock.patch("torch._export.serde.serialize.canonicalize", lambda same, *_: same):
        archive.save(program, eval_notes | {"absent": absent, "transformers": notes}, path)
    depends_on = ["length"] * has_fixed_length + ["weights"] * built.has_read_weights
    return Exported(depends_on, notes["labels"])


def export_graph(
    request: GraphRequest, weight_files: list[Path], length: int, path: Path
) -> Exported:
    """Writes the graph of a model that takes samples of `length` tokens, or images."""
    try:
        with _quietly():
            return _export(request, weight_files, length, path)
    except (PreparationError, OSError):
        raise
    except _Refusal as error:
        raise PreparationError(str(error)) from error
    except Exception as error:  # Transformers' classes fail in ways of their own.
        cause = str(error).partition(". ")[0] if isinstance(error, ExportError) else summary(error)
        raise PreparationError(f"its class cannot be exported: {cause}") from error
