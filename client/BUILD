load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library")

package(default_visibility = [
    "//:__pkg__",
    "//client:__subpackages__",
    "//tests:__subpackages__",
])

cc_library(
    name = "charts",
    srcs = ["charts.cc"],
    hdrs = ["charts.h"],
    deps = [
        ":html",
        "//proto:job_service",
        "@env//:absl",
    ],
)

cc_library(
    name = "commands",
    srcs = ["commands.cc"],
    hdrs = ["commands.h"],
    deps = [
        ":connection",
        ":export",
        ":format",
        ":job_file",
        ":local_cluster",
        ":progress",
        ":report",
        "//common:job_state",
        "//common:run_spec",
        "//common:status",
        "//common:version",
        "@env//:absl",
    ],
)

cc_library(
    name = "connection",
    srcs = ["connection.cc"],
    hdrs = ["connection.h"],
    deps = [
        "//common:digest",
        "//common:file",
        "//common:file_client",
        "//common:job_state",
        "//common:rpc",
        "//common:status",
        "//proto:job_service",
        "//proto:job_service_grpc",
        "//proto:rank",
        "@env//:absl",
    ],
)

cc_library(
    name = "export",
    srcs = ["export.cc"],
    hdrs = ["export.h"],
    deps = [
        ":connection",
        ":format",
        ":model_folder",
        "//common:digest",
        "//common:json",
        "//common:manifest",
        "//common:safetensors",
        "//common:status",
        "@env//:absl",
    ],
)

cc_library(
    name = "format",
    srcs = ["format.cc"],
    hdrs = ["format.h"],
    deps = [
        ":units",
        "//common:job_state",
        "//common:run_spec",
        "//proto:job_service",
        "//proto:plan",
        "@env//:absl",
        "@env//:protobuf",
    ],
)

cc_library(
    name = "html",
    hdrs = ["html.h"],
    deps = ["@env//:absl"],
)

cc_library(
    name = "job_file",
    srcs = ["job_file.cc"],
    hdrs = ["job_file.h"],
    deps = [
        ":image_folder",
        ":model_folder",
        ":yaml_proto",
        "//common:file",
        "//common:job_plan",
        "//common:recording",
        "//common:run_spec",
        "//common:status",
        "//common:subprocess",
        "//proto:rank",
        "@env//:absl",
    ],
)

cc_library(
    name = "local_cluster",
    srcs = ["local_cluster.cc"],
    hdrs = ["local_cluster.h"],
    deps = [
        ":connection",
        "//common:status",
        "//common:subprocess",
        "@env//:absl",
    ],
)

cc_binary(
    name = "lockstep",
    srcs = ["main.cc"],
    deps = [
        ":commands",
        "//common:version",
    ],
)

cc_library(
    name = "model_folder",
    srcs = ["model_folder.cc"],
    hdrs = ["model_folder.h"],
    deps = [
        "//common:file",
        "//common:manifest",
        "//common:status",
        "@env//:absl",
    ],
)

cc_library(
    name = "progress",
    srcs = ["progress.cc"],
    hdrs = ["progress.h"],
    deps = [
        ":format",
        "//common:job_state",
        "//common:run_spec",
        "//proto:job",
        "@env//:absl",
    ],
)

cc_library(
    name = "report",
    srcs = ["report.cc"],
    hdrs = ["report.h"],
    deps = [
        ":charts",
        ":connection",
        ":format",
        ":html",
        ":units",
        "//common:operator_text",
        "//common:run_spec",
        "//common:status",
        "@env//:absl",
    ],
)

cc_library(
    name = "units",
    hdrs = ["units.h"],
    deps = ["@env//:absl"],
)

cc_library(
    name = "yaml_proto",
    srcs = ["yaml_proto.cc"],
    hdrs = ["yaml_proto.h"],
    deps = [
        "//common:proto_time",
        "//common:spelling",
        "//common:status",
        "//common:text",
        "@env//:absl",
        "@env//:protobuf",
        "@env//:yaml",
    ],
)

cc_library(
    name = "image_folder",
    srcs = ["image_folder.cc"],
    hdrs = ["image_folder.h"],
    deps = [
        "//common:file",
        "//common:status",
        "//common:text",
        "@env//:absl",
        "@env//:zip",
    ],
)
