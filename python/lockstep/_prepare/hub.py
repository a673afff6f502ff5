"""Downloads the models that hf:// names stand for, into the standard cache of the hub."""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import huggingface_hub
from huggingface_hub import errors

from lockstep import _model_folder
from lockstep._errors import PreparationError, summary

_WHOLE_FILE = "model.safetensors"
# A repository with a tokenizer has at least one of these.
_TOKENIZER_FILES = ("tokenizer_config.json", "config.json", "tokenizer.json")
_OWNERS = {
    "model": "a model of Transformers",
    "tokenizer": "a tokenizer",
    "adapter": "a PEFT adapter",
}

Part = Literal["model", "config", "tokenizer", "adapter"]


@contextlib.contextmanager
def _explaining(repository: str, revision: str, part: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        raise PreparationError(
            f"{repository} is gated; accept its terms on its page of the hub, and then run "
            "`hf auth login` or set HF_TOKEN"
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise PreparationError(
            f"the hub has no model {repository}; check the name, and for a private model run "
            "`hf auth login` or set HF_TOKEN"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise PreparationError(f"{repository} has no branch, tag or commit {revision}") from error
    except errors.LocalEntryNotFoundError as error:
        cause = (
            "HF_HUB_OFFLINE is set"
            if huggingface_hub.constants.HF_HUB_OFFLINE
            else f"the hub did not give it ({summary(error.__cause__ or error)})"
        )
        raise PreparationError(
            f"{repository} is not in this host's cache, and {cause}; check the name and the "
            "revision, submit the job once while online, or give a local folder"
        ) from error
    except errors.EntryNotFoundError as error:
        raise PreparationError(
            f"{repository} lacks a file that {_OWNERS[part]} has: {summary(error)}"
        ) from error
    except (OSError, errors.HFValidationError, errors.HfHubHTTPError) as error:
        raise PreparationError(f"cannot download {repository}: {summary(error)}") from error


def _fetch_weights(repository: str, commit: str) -> None:
    """Downloads model.safetensors, or else the index and the files that it names."""

    def fetch(name: str) -> Path:
        return Path(huggingface_hub.hf_hub_download(repository, name, revision=commit))

    missing: Exception | None = None
    for name in (_WHOLE_FILE, _model_folder.INDEX):
        try:
            found = fetch(name)
        except errors.EntryNotFoundError as error:
            missing = error
            continue
        if name != _WHOLE_FILE:
            for shard in sorted(set(json.loads(found.read_bytes())["weight_map"].values())):
                fetch(shard)
        return
    if isinstance(missing, errors.LocalEntryNotFoundError):
        raise missing
    raise PreparationError(
        f"{repository} has no safetensors weights; load it with Transformers and save it to a "
        "folder, or give `init: random`"
    )


def _parse(name: str) -> tuple[str, str]:
    match = re.fullmatch(r"hf://([^/@]+(?:/[^/@]+)?)/?(?:@(.+))?", name)
    if not match:
        raise PreparationError("write it as hf://ORG/NAME or hf://ORG/NAME@REVISION")
    return match[1], match[2] or "main"


def _fetch_first(repository: str, revision: str, names: Sequence[str]) -> Path:
    """Downloads the first of the files that exists, and returns the folder of its commit."""
    for name in names[:-1]:
        with contextlib.suppress(errors.EntryNotFoundError):
            return _fetch_first(repository, revision, [name])
    return Path(huggingface_hub.hf_hub_download(repository, names[-1], revision=revision)).parent


def _fetch_companions(repository: str, commit: str) -> None:
    # Offline, the cache serves what it has, and a missing file shows when it is needed.
    with contextlib.suppress(errors.LocalEntryNotFoundError):
        huggingface_hub.snapshot_download(
            repository,
            revision=commit,
            allow_patterns=_model_folder.download_globs(),
            ignore_patterns=["[!a]*/*"],
        )


def download(name: str, part: Part) -> tuple[str, Path]:
    """Returns the hf:// name with its commit, and the folder that holds that part of it.

    A "config" is all of a model but its weights.
    """
    repository, revision = _parse(name)
    with _explaining(repository, revision, "model" if part == "config" else part):
        if part == "adapter":
            config, weights = _model_folder.ADAPTER_FILES
            folder = _fetch_first(repository, revision, [config])
            _fetch_first(repository, folder.name, [weights])
        else:
            names = _TOKENIZER_FILES if part == "tokenizer" else ["config.json"]
            folder = _fetch_first(repository, revision, names)
            _fetch_companions(repository, folder.name)
        if part == "model":
            _fetch_weights(repository, folder.name)
    return f"hf://{repository}@{folder.name}", folder
