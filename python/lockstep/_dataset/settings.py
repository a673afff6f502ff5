"""The fields of a job that decide how a data set is read. This module imports no library."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Settings:
    # Maps roles, such as `text`, to the names of their columns in the files.
    columns: dict[str, str] = field(default_factory=dict)
    # Whether a column of labels beside the text makes the rows samples of a classifier.
    reads_labels: bool = True
    # Whether the job has `loss.dpo`.
    wants_pairs: bool = False
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    allow_unused: list[str] = field(default_factory=list)
