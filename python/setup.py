"""Generates `lockstep.v1`, the gRPC stubs of the public API, as the package is built."""

from importlib import resources
from pathlib import Path

from grpc_tools import protoc
from setuptools import setup
from setuptools.command.build_py import build_py

PUBLIC_FILES = (
    "admin_service",
    "checkpoint",
    "file_service",
    "job",
    "job_service",
    "job_spec",
    "plan",
)


class BuildWithStubs(build_py):
    def run(self) -> None:
        super().run()
        target = Path(self.build_lib)
        arguments = ["protoc", "-Iproto", f"-I{resources.files('grpc_tools') / '_proto'}"]
        arguments += [f"--{kind}_out={target}" for kind in ("python", "pyi", "grpc_python")]
        if protoc.main(arguments + [f"lockstep/v1/{name}.proto" for name in PUBLIC_FILES]):
            raise RuntimeError("protoc failed")
        (target / "lockstep/v1/__init__.py").touch()


setup(cmdclass={"build_py": BuildWithStubs})
