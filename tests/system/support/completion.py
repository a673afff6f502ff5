"""The client's completion of commands, asked as bash asks it."""

import subprocess

from harness import BIN, QUIET


def completions(line):
    """Returns the words that bash is offered for a line."""
    script = (
        'source <(lockstep completion bash); eval "set -- $(complete -p lockstep)"; eval "$5 a b c"'
    )
    variables = {"PATH": f"{BIN}:/usr/bin:/bin", "COMP_LINE": line, "COMP_POINT": str(len(line))}
    return subprocess.run(
        ["bash", "-c", script], env=variables, text=True, check=True, **QUIET
    ).stdout.split()


def all_commands():
    """Returns every command and subcommand, such as "run" and "token revoke"."""
    names = completions("lockstep ")
    return names + [
        f"{name} {below}" for name in names for below in completions(f"lockstep {name} ")
    ]
