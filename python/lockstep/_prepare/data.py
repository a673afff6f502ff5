"""Gets the prepared folder of a `data.dataset` from the cache, or makes it."""

import dataclasses
from pathlib import Path

from lockstep import _model_folder
from lockstep._dataset.files import find_files
from lockstep._dataset.settings import Settings
from lockstep._prepare.cache import Cache, Entry, file_digest, key_of


def find_prepared(
    pattern: str, folder: Path, tokenizer_folder: Path, settings: Settings
) -> tuple[Entry, bool]:
    """Returns the entry for the files that `pattern` names from `folder` on, and whether it is new.

    Its facts are those that `write_prepared` returns.
    """
    files, skipped = find_files(pattern, folder)
    names = _model_folder.tokenizer_files(tokenizer_folder)
    names.update(_model_folder.chat_templates(tokenizer_folder))
    # The config may choose the tokenizer's class.
    names.update(path.name for path in tokenizer_folder.glob("config.json"))
    digests = {name: file_digest(tokenizer_folder / name) for name in names}
    sources = [(file.path.name, file_digest(file.path)) for file in files]
    key = key_of(sources, digests, dataclasses.asdict(settings))
    cache = Cache("datasets")
    entry = found = cache.find(key)
    if entry is None:
        from lockstep._dataset.writer import write_prepared

        with cache.draft() as draft:
            digest = digests.get("tokenizer.json", "")
            facts = write_prepared(files, tokenizer_folder, digest, settings, draft)
            entry = cache.keep(draft, key, facts)
    entry.facts["warnings"] += skipped
    return entry, found is None
