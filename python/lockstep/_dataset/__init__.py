"""Reads the files of a `data.dataset`, and tokenises them into a prepared folder."""
