"""Exports a class of Transformers, without its weights, as a job's `model.graph`."""
