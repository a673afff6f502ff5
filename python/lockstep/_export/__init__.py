"""The parts of `lockstep.export`."""
