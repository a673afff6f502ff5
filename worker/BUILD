load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library")

package(default_visibility = [
    "//:__pkg__",
    "//tests:__subpackages__",
    "//worker:__pkg__",
])

cc_library(
    name = "attempt",
    srcs = ["attempt.cc"],
    hdrs = ["attempt.h"],
    deps = [
        ":courier",
        ":outbox",
        ":pulses",
        ":rank_process",
        ":rank_server",
        ":site",
        "//common:failure",
        "//common:lease",
        "//common:run_spec",
        "//common:status",
        "@env//:absl",
    ],
)

cc_library(
    name = "courier",
    srcs = ["courier.cc"],
    hdrs = ["courier.h"],
    deps = [
        ":line",
        ":site",
        "//common:digest",
        "//common:file_client",
        "//common:status",
        "//proto:file_service",
        "//proto:worker_service_grpc",
        "@env//:absl",
    ],
)

cc_library(
    name = "line",
    srcs = ["line.cc"],
    hdrs = ["line.h"],
    deps = [
        "//common:rpc",
        "@env//:absl",
    ],
)

cc_binary(
    name = "lockstep-worker",
    srcs = ["main.cc"],
    deps = [
        ":server",
        "//common:daemon",
        "//common:version",
    ],
)

cc_library(
    name = "outbox",
    srcs = ["outbox.cc"],
    hdrs = ["outbox.h"],
    deps = [
        ":line",
        "//common:failure",
        "//proto:worker_service",
        "//proto:worker_service_grpc",
        "@env//:absl",
        "@env//:grpc",
    ],
)

cc_library(
    name = "pulses",
    srcs = ["pulses.cc"],
    hdrs = ["pulses.h"],
    deps = [
        "//common:lease",
        "//proto:report",
        "@env//:absl",
    ],
)

cc_library(
    name = "rank_process",
    srcs = ["rank_process.cc"],
    hdrs = ["rank_process.h"],
    deps = [
        "//common:failure",
        "//common:lease",
        "//common:status",
        "//common:subprocess",
        "//common:text",
        "//proto:rank",
        "@env//:absl",
        "@env//:protobuf",
    ],
)

cc_library(
    name = "rank_server",
    srcs = ["rank_server.cc"],
    hdrs = ["rank_server.h"],
    deps = [
        "//common:file",
        "//common:rpc",
        "//proto:rank",
        "//proto:rank_grpc",
        "//proto:rendezvous_service_grpc",
        "@env//:absl",
        "@env//:grpc",
    ],
)

cc_library(
    name = "registration",
    srcs = ["registration.cc"],
    hdrs = ["registration.h"],
    deps = [
        ":attempt",
        ":line",
        ":site",
        "//common:lease",
        "//common:proto_time",
        "//proto:worker_service_grpc",
        "@env//:absl",
    ],
)

cc_library(
    name = "server",
    srcs = ["server.cc"],
    hdrs = ["server.h"],
    deps = [
        ":registration",
        "//common:daemon",
        "//common:digest",
        "//common:lease",
        "//common:rpc",
        "//common:status",
        "//common:subprocess",
        "@env//:absl",
    ],
)

cc_library(
    name = "site",
    hdrs = ["site.h"],
    deps = [
        "//common:digest_store",
        "//common:file",
        "@env//:grpc",
    ],
)
