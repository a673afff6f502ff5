"""Exports a job with the command line and with the Python client, and compares the two."""

import lockstep


def files_of(folder):
    paths = [path for path in folder.rglob("*") if path.is_file()]
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def export_from_python(cli, job_id, name, **options):
    """Returns the warnings. The test must use the fixture `stubs`."""
    with lockstep.Client(cli.env["LOCKSTEP_COORDINATOR"]) as client:
        return client.export(job_id, cli.folder / name, **options).warnings


def export_twice(cli, job_id, name, **options):
    """Exports to `name` and to `name`-python, which must agree. Returns the warnings.

    `options` are the Python client's.
    """
    flags = []
    for key, value in options.items():
        flag = "--" + key.replace("_", "-")
        for one in value if isinstance(value, list) else [value]:
            flags += [flag] if one is True else [flag, one]
    lines = cli("export", job_id, name, *flags).stderr.splitlines()
    printed = [line.removeprefix("warning: ") for line in lines if line.startswith("warning: ")]
    warned = export_from_python(cli, job_id, f"{name}-python", **options)

    wanted, found = files_of(cli.folder / name), files_of(cli.folder / f"{name}-python")
    assert found.keys() == wanted.keys()
    assert [file for file in wanted if found[file] != wanted[file]] == []
    spelled = [one.replace(f"{cli.folder / name}-python", name) for one in warned]
    assert [one.replace("merge=True", "--merge") for one in spelled] == printed
    return printed
