"""Python imports this at its start, once `lockstep check` has put a copy on PYTHONPATH."""

from lockstep._watch.startup import start

start()
