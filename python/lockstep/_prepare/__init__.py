"""Turns a job as a user writes it into one that a cluster with no Python can run."""
