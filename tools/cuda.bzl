"""Rules for code that exists only under `--config=cuda`."""

load("@env//:paths.bzl", "PREFIX")
load("@rules_cc//cc:defs.bzl", "cc_library")

CUDA_ONLY = select({
    Label("//tools:cuda"): [],
    "//conditions:default": ["//tools:unavailable"],
})

# Machine code for Turing to Blackwell, and PTX for what comes later.
_ARCHITECTURES = " ".join(
    ["-gencode=arch=compute_{0},code=sm_{0}".format(n) for n in (75, 80, 90, 100, 120)] +
    ["-gencode=arch=compute_120,code=compute_120"],
)

def cuda_library(name, src, hdrs):
    """Compiles one .cu file with nvcc, without fused multiply-adds, as .bazelrc does for C++.

    Args:
      name: The library.
      src: The .cu file.
      hdrs: All of the project's headers that it includes.
    """
    native.genrule(
        name = name + "_compile",
        srcs = [src] + hdrs,
        outs = [name + ".pic.o"],
        cmd = " ".join([
            "{0}/bin/nvcc -ccbin {0}/bin/x86_64-conda-linux-gnu-g++".format(PREFIX),
            "-std=c++20 -O3 --fmad=false -Werror=all-warnings -I.",
            "-Xcompiler=-fPIC,-Wall,-Wextra,-Werror",
            _ARCHITECTURES,
            "-c $(location {}) -o $@".format(src),
        ]),
        target_compatible_with = CUDA_ONLY,
    )
    cc_library(name = name, srcs = [name + ".pic.o"], deps = ["@env//:torch_cuda"])
