load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library")

package(default_visibility = [
    "//:__pkg__",
    "//tests:__subpackages__",
    "//tools/thin:__pkg__",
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
        "//common:log",
        "//common:run_spec",
        "//common:status",
        "@env//:absl",
    ],
)

cc_library(
    name = "cache",
    srcs = ["cache.cc"],
    hdrs = ["cache.h"],
    deps = [
        "//common:digest_store",
        "//common:status",
        "@env//:absl",
    ],
)

cc_library(
    name = "checker",
    srcs = ["checker.cc"],
    hdrs = ["checker.h"],
    deps = [
        ":line",
        ":site",
        ":supplies",
        "//common:rank_program",
        "//common:status",
        "//common:text",
        "//proto:worker_service",
        "//proto:worker_service_grpc",
    ],
)

cc_library(
    name = "courier",
    srcs = ["courier.cc"],
    hdrs = ["courier.h"],
    deps = [
        ":line",
        ":site",
        ":supplies",
        "//common:digest",
        "//common:file_client",
        "//common:status",
        "//proto:worker_service_grpc",
        "@env//:absl",
    ],
)

cc_library(
    name = "host",
    srcs = ["host.cc"],
    hdrs = ["host.h"],
    deps = [
        ":options",
        "//common:address",
        "//common:digest",
        "//common:names",
        "//common:rank_program",
        "//common:status",
        "//common:version",
        "//proto:job_service",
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
        "//common:flags",
        "//common:version",
    ],
)

cc_library(
    name = "options",
    hdrs = ["options.h"],
    deps = ["//common:access"],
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
        ":checker",
        ":line",
        ":site",
        "//common:lease",
        "//common:log",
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
        ":host",
        ":options",
        ":registration",
        "//common:address",
        "//common:daemon",
        "//common:lease",
        "//common:rank_program",
        "//common:scrape",
        "//common:status",
        "//common:text",
        "@env//:absl",
    ],
)

cc_library(
    name = "site",
    hdrs = ["site.h"],
    deps = [
        ":cache",
        "//common:file",
        "@env//:grpc",
    ],
)

cc_library(
    name = "supplies",
    srcs = ["supplies.cc"],
    hdrs = ["supplies.h"],
    deps = [
        ":line",
        ":site",
        "//common:file_client",
        "//common:job_inputs",
        "//common:names",
        "//common:status",
        "@env//:absl",
    ],
)
