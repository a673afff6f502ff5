load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library")
load("//tests:defs.bzl", "TEST_COPTS")
load("//tools:cuda.bzl", "CUDA_COPTS")
load("//tools:dist.bzl", "dist")

package(default_visibility = [
    "//tests:__subpackages__",
    "//tools/thin:__pkg__",
])

# Preload libcuda.so.1 to run CUDA programs without a GPU.
filegroup(
    name = "dry_gpu",
    srcs = [
        ":libcuda.so.1",
        ":spy.so",
    ],
)

cc_library(
    name = "stand_ins",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = [
            "planted.cc",
            "spy.cc",
        ],
    ),
    copts = CUDA_COPTS + ["-fvisibility=hidden"],
    linkstatic = True,
    deps = ["@cuda//:headers"],
    alwayslink = True,
)

genrule(
    name = "stubs",
    srcs = [
        ":stand_ins",
        "@cuda//:made",
    ],
    outs = ["stubs.txt"],
    cmd = "$(location list_stubs.sh) \"$$(cat $(location @cuda//:made))\" $(location :stand_ins) > $@",
    tools = ["list_stubs.sh"],
)

cc_binary(
    name = "libcuda.so.1",
    additional_linker_inputs = [":stubs"],
    linkopts = [
        "-Wl,-soname,libcuda.so.1",
        "-Wl,@$(location :stubs)",
    ],
    linkshared = True,
    deps = [":stand_ins"],
)

cc_binary(
    name = "spy.so",
    srcs = [
        "reports.h",
        "settings.h",
        "spy.cc",
    ],
    linkshared = True,
    deps = ["@env//:torch"],
)

# With these, the objects of the CPU build make a program of the CUDA build.
cc_library(
    name = "cuda",
    deps = [
        "//worker/engine/comm:nccl",
        "//worker/engine/device:gpus_cuda",
        "//worker/engine/kernels/cuda",
    ],
)

cc_binary(
    name = "lockstep-rank",
    deps = [
        ":cuda",
        "//worker/engine:main",
    ],
)

dist(
    name = "dist",
    programs = [
        ":lockstep-rank",
        "//client:lockstep",
        "//coordinator:lockstep-coordinator",
        "//worker:lockstep-worker",
    ],
)

cc_binary(
    name = "planted",
    srcs = ["planted.cc"],
    copts = TEST_COPTS,
    deps = [
        ":cuda",
        "//worker/engine/device",
        "//worker/engine/mesh",
    ],
)
