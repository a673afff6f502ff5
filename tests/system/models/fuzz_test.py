"""Damaged archives, safetensors and .npy files are read or refused, and never crash a reader."""

import io
import json
import random
import subprocess
import zipfile

import lockstep
import numpy as np
import oracle
import pytest
import safetensors.numpy
import zoo
from harness import BUILT

ODD_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    7,
    2**31,
    2**62,
    -(2**63),
    1e300,
    "",
    "x",
    [],
    {},
    [[]],
    {"as_int": -3},
]


def mutate_bytes(content, rng, span):
    content = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        at = rng.choice(span) % max(len(content), 1)
        content[at : at + rng.choice([0, 1, 1, 1, 8, 10**6])] = rng.choice(
            [
                b"",
                b"\xff" * 8,
                b"9" * 19,
                b"-",
                rng.randbytes(1),
                rng.choice(b"0123456789").to_bytes(),
            ]
        )
    return bytes(content)


def places(value):
    """Every (container, key) within a JSON value."""
    for key in (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    ):
        yield value, key
        yield from places(value[key])


def mutate_json(text, rng):
    root = json.loads(text)
    everywhere = list(places(root))
    container, key = rng.choice(everywhere)
    kin = [other[name] for other, name in everywhere if name == key]
    if rng.random() < 0.2:
        del container[key]
    else:
        container[key] = json.loads(json.dumps(rng.choice(rng.choice([ODD_VALUES, kin]))))
    return json.dumps(root).encode()


def npy_mutants(folder, rng):
    np.save(folder / "seed.npy", np.arange(50, dtype=np.int32))
    content = (folder / "seed.npy").read_bytes()
    while True:
        yield mutate_bytes(content, rng, range(80))


def safetensors_mutants(folder, rng):
    content = safetensors.numpy.save({"a": np.ones((3, 4), np.float32), "b": np.ones((), np.int64)})
    end = 8 + int.from_bytes(content[:8], "little")
    while True:
        yield mutate_bytes(content, rng, range(end))
        header = mutate_json(content[8:end], rng)
        yield len(header).to_bytes(8, "little") + header + content[end:]


def pt2_mutants(folder, rng):
    seeds = []
    for make in (zoo.awkward, zoo.routed, zoo.recurrent):
        model, data, loss = make()
        lockstep.export(model, oracle.batch_of(data, 0, 4), folder / "seed.pt2", loss=loss)
        seeds.append((folder / "seed.pt2").read_bytes())
    while True:
        content = rng.choice(seeds)
        yield mutate_bytes(content, rng, range(-3000, 500))
        source = zipfile.ZipFile(io.BytesIO(content))
        for target in ("model.json",) * 3 + ("weights_config.json",):
            with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
                for name in source.namelist():
                    entry = source.read(name)
                    archive.writestr(
                        name, mutate_json(entry, rng) if name.endswith(target) else entry
                    )
            yield buffer.getvalue()


@pytest.mark.parametrize("batches", [1, pytest.param(50, marks=pytest.mark.full)])
@pytest.mark.parametrize("mutants", [npy_mutants, safetensors_mutants, pt2_mutants])
def test_mutants_are_read_or_refused(tmp_path, mutants, batches):
    stream = mutants(tmp_path, random.Random(batches))
    paths = [tmp_path / f"{number}.{mutants.__name__.split('_')[0]}" for number in range(300)]
    for _ in range(batches):
        for path in paths:
            path.write_bytes(next(stream))
        result = subprocess.run(
            [BUILT / "tests/engine/read_files", *paths], capture_output=True, text=True, timeout=300
        )
        assert result.returncode == 0, result.stdout[-200:] + result.stderr
        outcomes = [line.split()[-1] for line in result.stdout.splitlines()]
        assert len(outcomes) == len(paths)
        assert min(outcomes.count("read"), outcomes.count("refused")) >= 3
