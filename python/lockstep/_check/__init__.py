"""The part of `lockstep check` that starts a script, and judges what `_watch` recorded of it."""
