"""Turns conversations into tokens and targets, for `lockstep.write_chat`."""
