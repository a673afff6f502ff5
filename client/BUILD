load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library")

package(default_visibility = [
    "//:__pkg__",
    "//client:__subpackages__",
    "//tests:__subpackages__",
    "//tools/thin:__pkg__",
])

cc_library(
    name = "arguments",
    hdrs = ["arguments.h"],
    deps = [
        "//common/net",
        "@env//:absl",
    ],
)

cc_library(
    name = "backup",
    srcs = ["backup.cc"],
    hdrs = ["backup.h"],
    deps = [
        ":arguments",
        ":service",
        "//common",
        "//common/formats",
        "//common/io",
        "//common/spec",
        "//display:units",
        "@env//:absl",
    ],
)

cc_library(
    name = "cluster_commands",
    srcs = ["cluster_commands.cc"],
    hdrs = ["cluster_commands.h"],
    deps = [
        ":arguments",
        ":service",
        "//common",
        "//display:cluster_text",
        "//display:units",
        "@env//:absl",
    ],
)

cc_library(
    name = "commands",
    srcs = ["commands.cc"],
    hdrs = ["commands.h"],
    deps = [
        ":arguments",
        ":export",
        ":job_file",
        ":profile",
        ":progress",
        ":service",
        ":tensorboard",
        "//common",
        "//common/io",
        "//common/spec",
        "//display:format",
        "//display:report",
        "@env//:absl",
    ],
)

cc_library(
    name = "completion",
    srcs = ["completion.cc"],
    hdrs = ["completion.h"],
    deps = ["@env//:absl"],
)

cc_library(
    name = "connection",
    srcs = ["connection.cc"],
    hdrs = ["connection.h"],
    deps = [
        "//common",
        "//common/io",
        "//common/net",
        "//common/spec",
        "//display:report",
        "//proto:admin_service",
        "//proto:admin_service_grpc",
        "//proto:job_service",
        "//proto:job_service_grpc",
        "//proto:rank",
        "@env//:absl",
    ],
)

cc_library(
    name = "doctor",
    srcs = ["doctor.cc"],
    hdrs = ["doctor.h"],
    deps = [
        ":arguments",
        ":service",
        ":yaml_proto",
        "//common",
        "//common/io",
        "//common/spec",
        "//display:units",
        "@env//:absl",
    ],
)

cc_library(
    name = "export",
    srcs = ["export.cc"],
    hdrs = ["export.h"],
    deps = [
        ":connection",
        "//common",
        "//common/formats",
        "//common/io",
        "//display:format",
        "@env//:absl",
    ],
)

cc_library(
    name = "job_file",
    srcs = ["job_file.cc"],
    hdrs = ["job_file.h"],
    deps = [
        ":yaml_proto",
        "//common",
        "//common/formats",
        "//common/io",
        "//common/spec",
        "@env//:absl",
    ],
)

cc_library(
    name = "local_cluster",
    srcs = ["local_cluster.cc"],
    hdrs = ["local_cluster.h"],
    deps = [
        ":connection",
        "//common",
        "//common/io",
        "@env//:absl",
    ],
)

cc_binary(
    name = "lockstep",
    srcs = ["main.cc"],
    deps = [
        ":backup",
        ":cluster_commands",
        ":commands",
        ":completion",
        ":doctor",
        "//common",
        "//common/net",
    ],
)

cc_library(
    name = "profile",
    srcs = ["profile.cc"],
    hdrs = ["profile.h"],
    deps = [
        ":connection",
        "//common",
        "//common/io",
        "@env//:absl",
    ],
)

cc_library(
    name = "progress",
    srcs = ["progress.cc"],
    hdrs = ["progress.h"],
    deps = [
        "//common/spec",
        "//display:format",
        "//proto:job",
        "@env//:absl",
    ],
)

cc_library(
    name = "service",
    srcs = ["service.cc"],
    hdrs = ["service.h"],
    deps = [
        ":arguments",
        ":connection",
        ":local_cluster",
        "//common",
        "//common/spec",
        "//display:format",
        "@env//:absl",
    ],
)

cc_library(
    name = "tensorboard",
    srcs = ["tensorboard.cc"],
    hdrs = ["tensorboard.h"],
    deps = [
        "//common",
        "//common/io",
        "//proto:job_service",
        "//third_party:tensorboard_event",
        "@env//:absl",
    ],
)

cc_library(
    name = "yaml_proto",
    srcs = ["yaml_proto.cc"],
    hdrs = ["yaml_proto.h"],
    deps = [
        "//common",
        "@env//:absl",
        "@env//:protobuf",
        "@env//:yaml",
    ],
)
