"""Downloads the models that hf:// names stand for, into the standard cache of the hub."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from lockstep import _model_folder
from lockstep._errors import PreparationError, summary

_WHOLE_FILE = "model.safetensors"


@contextlib.contextmanager
def _explaining(repository: str, revision: str) -> Iterator[None]:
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
            f"{repository} lacks a file that a model of Transformers has: {summary(error)}"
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


def download(name: str, with_weights: bool) -> tuple[str, Path]:
    """Returns the hf:// name with its commit, and the folder that holds the model."""
    match = re.fullmatch(r"hf://([^/@]+(?:/[^/@]+)?)/?(?:@(.+))?", name)
    if not match:
        raise PreparationError("write it as hf://ORG/NAME or hf://ORG/NAME@REVISION")
    repository, revision = match[1], match[2] or "main"
    with _explaining(repository, revision):
        config = Path(huggingface_hub.hf_hub_download(repository, "config.json", revision=revision))
        commit = config.parent.name
        # Offline, the cache serves what it has, and a missing file shows when it is needed.
        with contextlib.suppress(errors.LocalEntryNotFoundError):
            huggingface_hub.snapshot_download(
                repository,
                revision=commit,
                allow_patterns=_model_folder.download_globs(),
                ignore_patterns=["[!a]*/*"],
            )
        if with_weights:
            _fetch_weights(repository, commit)
    return f"hf://{repository}@{commit}", config.parent
