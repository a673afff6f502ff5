load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = [
    "//:__pkg__",
    "//tests:__subpackages__",
    "//worker/engine:__subpackages__",
])

cc_library(
    name = "builder",
    srcs = ["builder.cc"],
    hdrs = ["builder.h"],
    deps = [
        ":model",
        "//worker/engine/graph:call",
    ],
)

cc_library(
    name = "globs",
    hdrs = ["globs.h"],
    deps = ["//worker/engine/graph:signature"],
)

cc_library(
    name = "gpt2",
    srcs = ["gpt2.cc"],
    hdrs = ["gpt2.h"],
    deps = [
        ":language_model",
        ":model",
        ":modules",
        ":settings",
        "//common",
        "@env//:absl",
    ],
)

cc_library(
    name = "initial_value",
    srcs = ["initial_value.cc"],
    hdrs = ["initial_value.h"],
    deps = [
        "//common",
        "//worker/engine/files:element_reader",
        "//worker/engine/mesh:distributed_tensor",
        "//worker/engine/mesh:random_stream",
        "@env//:absl",
        "@env//:torch",
    ],
)

cc_library(
    name = "language_model",
    srcs = ["language_model.cc"],
    hdrs = ["language_model.h"],
    deps = [
        ":builder",
        ":settings",
        "@env//:torch",
    ],
)

cc_library(
    name = "layers",
    srcs = ["layers.cc"],
    hdrs = ["layers.h"],
    deps = [
        ":language_model",
        ":model",
        ":modules",
        ":supervised",
        "//common",
        "//proto:job_spec",
        "//worker/engine/mesh:random",
        "@env//:absl",
        "@env//:torch",
    ],
)

cc_library(
    name = "llama",
    srcs = ["llama.cc"],
    hdrs = ["llama.h"],
    deps = [
        ":language_model",
        ":model",
        ":rope",
        ":settings",
        "//common",
        "//worker/engine/graph:fused",
        "@env//:absl",
    ],
)

cc_library(
    name = "model",
    srcs = ["model.cc"],
    hdrs = ["model.h"],
    deps = [
        ":initial_value",
        "//worker/engine/graph:call",
        "//worker/engine/graph:shapes",
    ],
)

cc_library(
    name = "rope",
    srcs = ["rope.cc"],
    hdrs = ["rope.h"],
    deps = [
        ":settings",
        "@env//:torch",
    ],
)

cc_library(
    name = "settings",
    srcs = ["settings.cc"],
    hdrs = ["settings.h"],
    deps = [
        "//common",
        "//common/io",
        "@env//:absl",
    ],
)

cc_library(
    name = "transformers",
    srcs = ["transformers.cc"],
    hdrs = ["transformers.h"],
    deps = [
        ":gpt2",
        ":llama",
        ":model",
        "//common",
        "//proto:job_spec",
        "//worker/engine/files:inputs",
        "@env//:absl",
        "@env//:protobuf",
    ],
)

cc_library(
    name = "weights",
    srcs = ["weights.cc"],
    hdrs = ["weights.h"],
    deps = [
        ":model",
        "//common",
        "//common/formats",
        "//worker/engine/files:sharded",
        "@env//:absl",
    ],
)

cc_library(
    name = "crop_losses",
    srcs = ["crop_losses.cc"],
    deps = ["@env//:torch"],
    alwayslink = True,
)

cc_library(
    name = "modules",
    srcs = ["modules.cc"],
    hdrs = ["modules.h"],
    deps = [
        ":builder",
        "//worker/engine/mesh:random",
    ],
)

cc_library(
    name = "regnet",
    srcs = ["regnet.cc"],
    hdrs = ["regnet.h"],
    deps = [
        ":modules",
        "//proto:job_spec",
        "//worker/engine/graph:fused",
        "//worker/engine/mesh:random",
        "@env//:absl",
    ],
)

cc_library(
    name = "supervised",
    srcs = ["supervised.cc"],
    hdrs = ["supervised.h"],
    deps = [
        ":builder",
        "//proto:job_spec",
        "@env//:torch",
    ],
)

cc_library(
    name = "vision",
    srcs = ["vision.cc"],
    hdrs = ["vision.h"],
    deps = [
        ":crop_losses",
        ":model",
        ":regnet",
        ":supervised",
        "//common/spec",
        "//proto:job_spec",
        "//worker/engine/mesh:random",
        "@env//:absl",
    ],
)
