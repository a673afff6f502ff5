"""Prepares each run of a job. A job here is a `JobSpec` in the JSON form of Protocol Buffers."""

import contextlib
import copy
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lockstep import _images
from lockstep._errors import PreparationError, listed, summary
from lockstep._prepare import model as models
from lockstep._prepare.cache import file_digest
from lockstep._prepare.data import find_prepared
from lockstep._transformers import request as requests
from lockstep._transformers.request import GraphRequest

Message = dict[str, Any]

# The fields of a run that a preparation changes.
_CHANGED = ("model", "data", "validation")
# For data whose length the client cannot see, as it lies in a data root.
_USUAL_LENGTH = 128


@dataclass
class PreparedJob:
    job: Message
    # Where the files lie for the paths that are new in `job`.
    locations: dict[str, Path] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def locate(self, path: str, folder: Path) -> Path:
        """Returns where a path of `job` lies. A relative one starts at `folder`."""
        return self.locations.get(path) or folder / os.path.expanduser(path)


@contextlib.contextmanager
def _within(place: str) -> Iterator[None]:
    """Puts the job's field before an error."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise PreparationError(
            f"{place} needs the Python package {error.name}; run `pip install 'lockstep[all]'`"
        ) from error
    except PreparationError as error:
        raise PreparationError(f"{place}: {error}") from error
    except (OSError, ValueError) as error:
        raise PreparationError(f"{place}: {summary(error)}") from error


def _in_root(path: str) -> bool:
    return path.startswith("root://")


def _has_dataset(run: Message) -> bool:
    return "dataset" in run.get("data", {}) | run.get("validation", {}).get("data", {})


class _Preparer:
    def __init__(self, job: Message, folder: Path, use: str) -> None:
        self.result = PreparedJob(copy.deepcopy(job))
        self._folder = folder
        self._use = use
        # All runs of a job get the same commit of an hf:// name, even if its branch moves.
        self._pinned: dict[str, str] = {}
        candidates = job.get("compare", {}).get("candidates", [])
        self._recorded = next((run["recorded"] for run in candidates if "recorded" in run), None)

    def _locate(self, path: str) -> Path:
        return self.result.locate(path, self._folder)

    def _warn(self, warning: str) -> None:
        if warning not in self.result.warnings:
            self.result.warnings.append(warning)

    def _download(self, name: str, with_weights: bool) -> str:
        from lockstep._prepare import hub

        pinned, location = hub.download(self._pinned.get(name, name), with_weights)
        self._pinned[name] = pinned
        self.result.locations[pinned] = location
        return pinned

    def prepare(self, run: Message) -> None:
        """Changes the fields of a run in place."""
        model = run.get("model", {})
        if (weights := model.get("weights", {})).get("from", "").startswith("hf://"):
            with _within(f"model.weights.from {weights['from']}"):
                weights["from"] = self._download(weights["from"], with_weights=True)
        name = model.get("hugging_face", "")
        place = f"model.hugging_face {name}"
        if name.startswith("hf://"):
            is_wanted = model.get("init") != "RANDOM" and self._use != "planning"
            with _within(place):
                model["hugging_face"] = self._download(name, is_wanted)
        if not name or _in_root(name):
            if _has_dataset(run):
                raise PreparationError(
                    "data.dataset needs the tokenizer of a model.hugging_face on this host; run "
                    "`lockstep prepare` with a copy of the model, and give data.prepared"
                )
            return
        folder = self._locate(model["hugging_face"])
        try:
            with _within(place):
                config = models.read_config(folder)
        except PreparationError:
            # Without a data set to tokenise, the upload or the engine says what is wrong.
            if _has_dataset(run):
                raise
            return
        if self._use == "planning" and model.get("init") != "RANDOM":
            self._plan_without_weights(model, folder)
        self._tokenise(run, folder)
        if "graph" in model:
            return
        data = run.get("data", {})
        if self._recorded:
            data = {"tensors": f"{self._recorded}/batches.safetensors"}
        facts = self._facts_of(data)
        task = model.get("task") or _choose_task(config, model, data, facts)
        if models.is_built_in(config, model, task):
            return
        with _within(place):
            if "images" in data and task == requests.IMAGE_CLASSIFICATION:
                _follow_processor(run, folder)
            digest = file_digest(folder / "config.json")
            request = GraphRequest(config, model.get("config", {}), task, digest)
            self._add_graph(model, request, data, facts)

    def _plan_without_weights(self, model: Message, folder: Path) -> None:
        if not requests.weight_files(folder):
            model["init"] = "RANDOM"
            self._warn(f"the weights of {model['hugging_face']} are not here, and were not checked")

    def _tokenise(self, run: Message, model_folder: Path) -> None:
        training = run.get("data", {})
        inherited = training.get("columns", {})
        reads_labels = run["model"].get("task") != requests.CAUSAL_LM
        for place, data in (
            ("data", training),
            ("validation.data", run.get("validation", {}).get("data", {})),
        ):
            if "dataset" not in data:
                continue
            pattern, columns = data.pop("dataset"), data.pop("columns", inherited)
            with _within(f"{place}.dataset"):
                entry = find_prepared(pattern, self._folder, model_folder, columns, reads_labels)
            data["prepared"] = f"{pattern} (prepared {entry.key[:8]})"
            self.result.locations[data["prepared"]] = entry.folder
            for warning in entry.facts["warnings"]:
                self._warn(f"{place}.dataset: {warning}")

    def _facts_of(self, data: Message) -> Message:
        """Returns the content of the data's prepared.json, if the client can read one."""
        with contextlib.suppress(LookupError, OSError, ValueError):
            return dict(json.loads((self._locate(data["prepared"]) / "prepared.json").read_bytes()))
        return {}

    def _add_graph(
        self, model: Message, request: GraphRequest, data: Message, facts: Message
    ) -> None:
        folder = self._locate(model["hugging_face"])
        request.has_other_weights = "weights" in model
        request.starts_at_random = model.get("init") == "RANDOM"
        for file in [] if request.starts_at_random else requests.weight_files(folder):
            request.stored |= requests.read_shapes(file)
        if request.task != requests.CAUSAL_LM:
            request.classes = facts.get("classes", 0)
            request.label_names = facts.get("label_names", [])
            request.pad_token = facts.get("pad_token")
        if "images" in data and self._locate(data["images"]).is_dir():
            request.label_names = _images.classes(self._locate(data["images"]))
            request.classes = len(request.label_names)
        shapes = requests.read_shapes(self._locate(data["tensors"])) if "tensors" in data else {}
        request.further_inputs = sorted(shapes.keys() & {"position_ids", "token_type_ids"})
        if request.task == requests.IMAGE_CLASSIFICATION:
            sizes = [crop.get("size", 0) for crop in data.get("crops", [])]
            request.image_size = (sizes or shapes.get("pixel_values") or [0])[-1]
        length = data.get("sequence_length") or (shapes.get("input_ids") or [_USUAL_LENGTH])[-1]
        entry = models.find_graph(request, folder, max(length, 2))
        model["graph"] = f"{model['hugging_face']} (graph {entry.key[:8]})"
        self.result.locations[model["graph"]] = entry.folder / models.GRAPH_FILE
        if "from" in model.get("weights", {}) and entry.facts["labels"]:
            self._compare_labels(model["weights"]["from"], entry.facts["labels"])

    def _compare_labels(self, weights: str, labels: list[str]) -> None:
        """Warns if `model.weights.from` is a classifier whose logits mean other labels."""
        with contextlib.suppress(PreparationError, OSError, KeyError, TypeError):
            names = models.read_config(self._locate(weights))["id2label"]
            theirs = [names[str(number)] for number in range(len(names))]
            if theirs != labels and len(theirs) == len(labels):
                self._warn(
                    f"model.weights.from: the head of {weights} has the labels {listed(theirs)}, "
                    f"and its rows now stand for {listed(labels)}; to match labels by name, give "
                    "that folder as model.hugging_face"
                )


def _choose_task(config: Message, model: Message, data: Message, facts: Message) -> str:
    saved = models.task_of_config(config)
    if "images" in data:
        return requests.IMAGE_CLASSIFICATION
    if facts.get("classes") and saved == requests.CAUSAL_LM:
        raise PreparationError(
            "the data has labels, and the model was saved as a language model; give model.task as "
            "sequence_classification to predict the labels, or as causal_lm to train on the text"
        )
    if facts.get("classes"):
        return requests.SEQUENCE_CLASSIFICATION
    # Text with no labels can train only a language model. A built-in model's tensors do so too.
    is_unlabelled = bool(facts) or "text" in data or "tokens" in data
    if is_unlabelled or (
        "tensors" in data and models.is_built_in(config, model, requests.CAUSAL_LM)
    ):
        return requests.CAUSAL_LM
    return saved or requests.CAUSAL_LM


def _follow_processor(run: Message, folder: Path) -> None:
    """Gives the images the settings of the model's processor that the job leaves out."""
    data = run["data"]
    if {"crops", "mean", "std"} <= data.keys():
        return
    settings = models.find_image_settings(folder)
    if "crops" not in data and "crops" not in settings:
        raise PreparationError(f"{settings['problem']}; give data.crops, as in [{{size: 224}}]")
    for key in ("crops", "mean", "std"):
        data.setdefault(key, settings.get(key))
    # Training may take random crops, and validation still sees what the model will see in use.
    held_out = run.get("validation", {}).get("data", {})
    sizes = [[crop.get("size") for crop in one.get("crops", [])] for one in (data, settings)]
    if "images" in held_out and sizes[0] == sizes[1]:
        held_out.setdefault("crops", settings["crops"])


def prepare_job(job: Message, folder: Path, use: str = "training") -> PreparedJob:
    """Downloads, tokenises and exports what the job needs, and returns the job to submit.

    Relative paths start at `folder`. `use` is a `JobUse` of client/job/preparation.h.
    """
    preparer = _Preparer(job, folder, use)
    common = preparer.result.job
    preparer.prepare(common)
    compare = common.get("compare", {})
    for changes in [compare.get("reference", {}), *compare.get("candidates", [])]:
        if not changes.keys() & set(_CHANGED):
            continue
        # A run with other data may need another graph for the job's model, and the reverse.
        run = copy.deepcopy(job | changes)
        preparer.prepare(run)
        for key in run.keys() & set(_CHANGED):
            if key in changes or run[key] != common.get(key):
                changes[key] = run[key]
    return preparer.result
