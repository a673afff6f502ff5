"""Gets the prepared folder of a `data.dataset` from the cache, or makes it."""

from pathlib import Path

from lockstep import _model_folder
from lockstep._dataset.files import find_files
from lockstep._prepare.cache import Cache, Entry, file_digest, key_of


def find_prepared(
    pattern: str, folder: Path, model_folder: Path, columns: dict[str, str], reads_labels: bool
) -> Entry:
    """Returns the entry for the files that `pattern` names, from `folder` on.

    Its facts are those of prepared.json, with the key `warnings` beside them.
    """
    files, skipped = find_files(pattern, folder)
    companions = sorted(_model_folder.model_files(model_folder, with_weights=False))
    digests = {name: file_digest(model_folder / name) for name in companions}
    sources = [(file.path.name, file_digest(file.path)) for file in files]
    key = key_of(sources, digests, columns, reads_labels)
    cache = Cache("datasets")
    entry = cache.find(key)
    if entry is None:
        from lockstep._dataset.writer import write_prepared

        with cache.draft() as draft:
            digest = digests.get("tokenizer.json", "")
            facts = write_prepared(files, model_folder, digest, columns, reads_labels, draft)
            entry = cache.keep(draft, key, facts)
    entry.facts["warnings"] += skipped
    return entry
