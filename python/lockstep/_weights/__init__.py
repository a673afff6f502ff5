"""Exports the weights of a checkpoint, with the same files as client/export writes."""

from lockstep._weights.export import Exported, export_checkpoint

__all__ = ["Exported", "export_checkpoint"]
