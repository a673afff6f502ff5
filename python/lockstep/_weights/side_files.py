"""Collects the files beside an export's weights, as client/export/side_files.cc does."""

import io
import json
import posixpath
from typing import Any

from lockstep import _model_folder
from lockstep._weights.downloads import Downloader
from lockstep._weights.folder import ADAPTER_CONFIG, CONFIG
from lockstep._weights.overrides import json_text, parse_json, repeat_overrides
from lockstep.v1.checkpoint_pb2 import Checkpoint
from lockstep.v1.file_service_pb2 import LocateFileRequest
from lockstep.v1.job_pb2 import Job
from lockstep.v1.job_spec_pb2 import Data, JobSpec, Model

ROOT_PREFIX = "root://"


def _fetch_companions(downloader: Downloader, job: Job, source: str) -> dict[str, bytes]:
    """A file in a subfolder is an input of its own, whose path continues the folder's."""
    files, inside = {}, posixpath.join(source, "")
    for one in job.inputs:
        name = one.member if one.path == source else ""
        if one.path.startswith(f"{inside}additional_chat_templates/"):
            name = one.path.removeprefix(inside)
        if name == CONFIG or _model_folder.is_companion(name):
            content = io.BytesIO()
            downloader.download(LocateFileRequest(digest=one.digest, team=job.team), content)
            files[name] = content.getvalue()
    return files


def _belongs_to_tokenizer(name: str) -> bool:
    is_models = name == "generation_config.json" or name.endswith("processor_config.json")
    return _model_folder.is_loaded(name) and not is_models


def _fetch_model_files(
    downloader: Downloader, job: Job, run: JobSpec, warnings: list[str]
) -> dict[str, bytes]:
    """Returns the files of the model's folder, with the tokenizer that the run trained with."""
    model, tokenizer = run.model.hugging_face, run.data.tokenizer_folder
    files = {}
    if model.startswith(ROOT_PREFIX):
        warnings.append(
            f"the export has no {'' if tokenizer else 'tokenizer or '}generation config, as the "
            f"model is in a data root; copy {'it' if tokenizer else 'them'} from {model}"
        )
    elif model:
        files = _fetch_companions(downloader, job, model)
    if run.data.tokenizer == Data.BYTES and "tokenizer.json" in files:
        warnings.append(
            f"the export has the tokenizer of {model}, but the model was trained on bytes; give it "
            "the bytes of a text as its ids"
        )
    if not tokenizer:
        return files
    if tokenizer.startswith(ROOT_PREFIX):
        warnings.append(
            f"the export has no tokenizer, as that is in a data root; copy it from {tokenizer}"
        )
    others = _fetch_companions(downloader, job, tokenizer)
    kept = {name: files[name] for name in files if not _belongs_to_tokenizer(name)}
    return kept | {name: others[name] for name in others if _belongs_to_tokenizer(name)}


def _base_of(model: Model, warnings: list[str]) -> dict[str, str | None]:
    """Names the adapter's base, unless PEFT would find other weights under that name."""
    name, revision = model.hugging_face, ""
    if model.HasField("weights") or model.init == Model.RANDOM or not (name or model.exported):
        origin = "from model.weights" if model.HasField("weights") else "random"
        warnings.append(
            f"the adapter fits only the job's initial weights, which are {origin}, so its config "
            "names no base; merge=True exports both"
        )
        name = ""
    elif name.startswith("hf://"):
        name, _, revision = name.removeprefix("hf://").partition("@")
    return {"base_model_name_or_path": name or None, "revision": revision or None}


def _warn_of_other_config(trained: Any, base: Any, keys: set[str], warnings: list[str]) -> None:
    """A PEFT folder has no config.json, so whoever loads its base must repeat the job's changes."""
    keys = (keys | {"id2label"}) & trained.keys()
    if changed := {key: trained[key] for key in keys if trained[key] != base.get(key)}:
        settings = json.dumps(changed, sort_keys=True, ensure_ascii=False, separators=(",", ":"))
        warnings.append(
            "the job changed the base's config, which a PEFT folder does not record; export with "
            f"merge=True, or load the base with {settings}"
        )


def files_beside_weights(
    downloader: Downloader,
    job: Job,
    run: JobSpec,
    checkpoint: Checkpoint,
    is_adapter: bool,
    dtype: str,
) -> tuple[dict[str, bytes], list[str]]:
    """Returns the files and warnings. `dtype` is as config.json spells it, or is empty."""
    warnings: list[str] = []
    files = _fetch_model_files(downloader, job, run, warnings)
    if checkpoint.config_json:
        config, overridden = parse_json(checkpoint.config_json), set(run.model.config.fields)
        warnings += repeat_overrides(config, overridden, files)
        if is_adapter and CONFIG in files:
            _warn_of_other_config(config, parse_json(files[CONFIG]), overridden, warnings)
        # Transformers 5 reads the first name, and 4 the second.
        files[CONFIG] = json_text(
            config | ({"dtype": dtype, "torch_dtype": dtype} if dtype else {})
        )
    if is_adapter:
        files.pop(CONFIG, None)
        adapter = parse_json(checkpoint.adapter.config_json)
        files[ADAPTER_CONFIG] = json_text(adapter | _base_of(run.model, warnings))
        if adapter["modules_to_save"]:
            warnings.append(
                "some modules have trained in full, and Transformers' from_pretrained and pipeline "
                "may leave those out; load the adapter with PEFT, or export with merge=True"
            )
    return files, warnings
