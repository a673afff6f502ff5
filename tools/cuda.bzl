"""Rules for code that needs CUDA. Building any of it makes the CUDA environment."""

load("@env//:paths.bzl", "CUDA_PREFIX", "PREFIX")
load("@rules_cc//cc:defs.bzl", "cc_library")

# The toolkit's headers, and those of NCCL and CUDA LibTorch that the CPU environment lacks. A target
# with these flags must depend on a library of `@cuda`.
CUDA_COPTS = [
    "-isystem{}/targets/x86_64-linux/include".format(CUDA_PREFIX),
    "-idirafter{}/include".format(CUDA_PREFIX),
]

# Machine code for Turing to Blackwell, and PTX for what comes later.
_ARCHITECTURES = " ".join(
    ["-gencode=arch=compute_{0},code=sm_{0}".format(n) for n in (75, 80, 90, 100, 120)] +
    ["-gencode=arch=compute_120,code=compute_120"],
)

def linked_if_cuda(name, library):
    """A target that links a library under `--config=cuda`, and changes no compiler flag of its users.

    Args:
      name: The target.
      library: One that registers itself as it loads.
    """
    cc_library(
        name = name,
        implementation_deps = select({
            Label("//tools:cuda"): [library],
            "//conditions:default": [],
        }),
    )

def cuda_library(name, src, hdrs):
    """Compiles one .cu file with nvcc, which adds no fused multiply-add, as in .bazelrc.

    Args:
      name: The library.
      src: The .cu file.
      hdrs: All of the project's headers that it includes.
    """
    native.genrule(
        name = name + "_compile",
        srcs = [src, "@cuda//:made"] + hdrs,
        outs = [name + ".pic.o"],
        cmd = " ".join([
            "{}/bin/nvcc -ccbin {}/bin/x86_64-conda-linux-gnu-g++".format(CUDA_PREFIX, PREFIX),
            "-std=c++20 -O3 --fmad=false -Werror=all-warnings -I.",
            "-Xcompiler=-fPIC,-Wall,-Wextra,-Werror",
            _ARCHITECTURES,
            "-c $(location {}) -o $@".format(src),
        ]),
    )
    cc_library(name = name, srcs = [name + ".pic.o"], deps = ["@cuda//:torch"])
