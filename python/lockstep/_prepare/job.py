"""Prepares each run of a job."""

import contextlib
import copy
import json
from pathlib import Path
from typing import TYPE_CHECKING

from lockstep import _images
from lockstep._errors import PreparationError, listed
from lockstep._prepare import model as models
from lockstep._prepare import sweep
from lockstep._prepare.cache import file_digest
from lockstep._prepare.result import Message, PreparedJob, in_root, within
from lockstep._prepare.sources import Sources, data_of, has_dataset, is_packed
from lockstep._transformers import request as requests
from lockstep._transformers.request import GraphRequest

if TYPE_CHECKING:
    from lockstep._prepare.hub import Part

# The fields of a run that a preparation changes.
_CHANGED = ("model", "data", "validation")
# For data whose length the client cannot see, as it lies in a data root.
_USUAL_LENGTH = 128


class _Preparer:
    def __init__(self, job: Message, folder: Path, use: str) -> None:
        self.result = PreparedJob(copy.deepcopy(job))
        self._folder = folder
        self._use = use
        self._sources = Sources(self.result, folder)
        # All runs of a job get the same commit of an hf:// name, even if its branch moves.
        self._pinned: dict[str, str] = {}
        candidates = job.get("compare", {}).get("candidates", [])
        self._recorded = next((run["recorded"] for run in candidates if "recorded" in run), None)

    def _locate(self, path: str) -> Path:
        return self.result.locate(path, self._folder)

    def _pin(self, message: Message, key: str, place: str, part: "Part") -> None:
        """Downloads what the field `key` of a message names, if that is on the hub."""
        name: str = message.get(key, "")
        if not name.startswith("hf://"):
            return
        with within(f"{place} {name}"):
            from lockstep._prepare import hub

            pinned, location = hub.download(self._pinned.get(name, name), part)
        message[key] = self._pinned[name] = pinned
        self.result.locations[pinned] = location

    def _download(self, run: Message) -> None:
        model = run.get("model", {})
        self._pin(model.get("weights", {}), "from", "model.weights.from", "model")
        self._pin(model.get("lora", {}), "from", "model.lora.from", "adapter")
        needs_weights = model.get("init") != "RANDOM" and self._use != "planning"
        self._pin(
            model, "hugging_face", "model.hugging_face", "model" if needs_weights else "config"
        )
        for place, data in data_of(run).items():
            self._pin(data, "tokenizer_folder", f"{place}.tokenizer", "tokenizer")

    def prepare(self, run: Message) -> None:
        """Changes the fields of a run in place."""
        model = run.get("model", {})
        name = model.get("hugging_face", "")
        place = f"model.hugging_face {name}"
        self._download(run)
        if not name or in_root(name):
            self._sources.prepare(run)
            return
        folder = self._locate(model["hugging_face"])
        try:
            with within(place):
                config = models.read_config(folder)
        except PreparationError:
            # Without a data set to tokenise, the upload or the engine says what is wrong.
            if has_dataset(run):
                raise
            return
        if self._use == "planning" and model.get("init") != "RANDOM":
            self._plan_without_weights(model, folder)
        self._sources.prepare(run)
        if "graph" in model:
            return
        data = run.get("data", {})
        if self._recorded:
            data = {"tensors": f"{self._recorded}/batches.safetensors"}
        facts = self._facts_of(data)
        task = model.get("task") or _choose_task(config, model, data, facts)
        if models.is_built_in(config, model, task):
            return
        if is_packed(run) and task != requests.CAUSAL_LM:
            raise PreparationError(
                f"packing is for a language model, and the task is {task.lower()}; remove it"
            )
        with within(place):
            if "images" in data and task == requests.IMAGE_CLASSIFICATION:
                _follow_processor(run, folder)
            digest = file_digest(folder / "config.json")
            request = GraphRequest(config, model.get("config", {}), task, digest)
            request.packs = is_packed(run)
            self._add_graph(model, request, data, facts)

    def _plan_without_weights(self, model: Message, folder: Path) -> None:
        if not requests.weight_files(folder):
            model["init"] = "RANDOM"
            self.result.warn(
                f"the weights of {model['hugging_face']} are not here, and were not checked"
            )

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
        inputs = {*shapes, "position_ids"} if request.packs else set(shapes)
        request.further_inputs = sorted(inputs & {"position_ids", "token_type_ids"})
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
                self.result.warn(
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
    is_unlabelled = bool(facts) or not data.keys().isdisjoint(("text", "tokens", "mix"))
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
    sweep.check_values(job)
    preparer = _Preparer(job, folder, use)
    common = preparer.result.job
    preparer.prepare(common)
    sweep.check_paths(job, common)
    compare = common.get("compare", {})
    for changes in [compare.get("reference", {}), *compare.get("candidates", [])]:
        # The loss decides which columns of a data set are read.
        if not changes.keys() & {*_CHANGED, "loss"}:
            continue
        # A run with other data may need another graph for the job's model, and the reverse.
        run = copy.deepcopy(job | changes)
        preparer.prepare(run)
        for key in run.keys() & set(_CHANGED):
            if key in changes or run[key] != common.get(key):
                changes[key] = run[key]
    return preparer.result
