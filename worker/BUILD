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
        "//common",
        "//common/net",
        "//common/spec",
        "@env//:absl",
    ],
)

cc_library(
    name = "cache",
    srcs = ["cache.cc"],
    hdrs = ["cache.h"],
    deps = [
        "//common",
        "//common/io",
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
        "//common",
        "//common/spec",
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
        "//common",
        "//common/io",
        "//common/net",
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
        "//common",
        "//common/io",
        "//common/net",
        "//common/spec",
        "//proto:job_service",
        "@env//:absl",
    ],
)

cc_library(
    name = "line",
    srcs = ["line.cc"],
    hdrs = ["line.h"],
    deps = [
        "//common/net",
        "@env//:absl",
    ],
)

cc_binary(
    name = "lockstep-worker",
    srcs = ["main.cc"],
    deps = [
        ":server",
        "//common",
        "//common/daemon",
        "//common/net",
    ],
)

cc_library(
    name = "options",
    hdrs = ["options.h"],
    deps = ["//common/net"],
)

cc_library(
    name = "outbox",
    srcs = ["outbox.cc"],
    hdrs = ["outbox.h"],
    deps = [
        ":line",
        "//common/spec",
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
        "//common/net",
        "//proto:report",
        "@env//:absl",
    ],
)

cc_library(
    name = "rank_process",
    srcs = ["rank_process.cc"],
    hdrs = ["rank_process.h"],
    deps = [
        "//common",
        "//common/io",
        "//common/net",
        "//common/spec",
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
        "//common/io",
        "//common/net",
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
        "//common",
        "//common/net",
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
        "//common",
        "//common/daemon",
        "//common/net",
        "//common/spec",
        "@env//:absl",
    ],
)

cc_library(
    name = "site",
    hdrs = ["site.h"],
    deps = [
        ":cache",
        "//common/io",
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
        "//common",
        "//common/net",
        "//common/spec",
        "@env//:absl",
    ],
)
