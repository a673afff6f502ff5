load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library")

package(default_visibility = [
    "//:__pkg__",
    "//coordinator:__subpackages__",
    "//tests:__subpackages__",
    "//tools/thin:__pkg__",
])

cc_library(
    name = "active_job",
    srcs = ["active_job.cc"],
    hdrs = ["active_job.h"],
    deps = [
        "//common",
        "//common/spec",
        "//proto:record",
        "@env//:absl",
        "@env//:protobuf",
    ],
)

cc_library(
    name = "admin_service",
    srcs = ["admin_service.cc"],
    hdrs = ["admin_service.h"],
    deps = [
        ":gated",
        ":parts",
        ":upkeep",
        "//common",
        "//proto:admin_service_grpc",
        "@env//:grpc",
    ],
)

cc_library(
    name = "admission",
    srcs = ["admission.cc"],
    hdrs = ["admission.h"],
    deps = [
        ":inquiry",
        "//common",
        "//common/spec",
        "//proto:job_service",
        "@env//:absl",
        "@env//:protobuf",
    ],
)

cc_library(
    name = "catalogue",
    srcs = ["catalogue.cc"],
    hdrs = ["catalogue.h"],
    deps = [
        ":inquiry",
        ":parts",
        "//common",
        "//common/spec",
    ],
)

cc_library(
    name = "checks",
    srcs = ["checks.cc"],
    hdrs = ["checks.h"],
    deps = [
        ":feeds",
        "//common",
        "//common/io",
        "//common/spec",
        "//proto:worker_service",
        "@env//:absl",
    ],
)

cc_library(
    name = "cluster",
    srcs = [
        "cluster.cc",
        "cluster_advance.cc",
        "cluster_workers.cc",
    ],
    hdrs = ["cluster.h"],
    deps = [
        ":admission",
        ":dispatch",
        ":inquiry",
        ":job_store",
        ":premises",
        ":recovery",
        ":results",
        ":roster",
        ":scheduler",
        ":teams",
        "//common",
        "//common/net",
        "//common/spec",
        "@env//:absl",
        "@env//:protobuf",
    ],
)

cc_library(
    name = "database",
    srcs = ["database.cc"],
    hdrs = ["database.h"],
    deps = [
        "//common",
        "//common/io",
        "@env//:absl",
        "@env//:protobuf",
        "@env//:sqlite",
    ],
)

cc_library(
    name = "dispatch",
    srcs = ["dispatch.cc"],
    hdrs = ["dispatch.h"],
    deps = [
        ":active_job",
        ":placement",
        ":recovery",
        "//common/spec",
        "@env//:absl",
    ],
)

cc_library(
    name = "explain",
    srcs = ["explain.cc"],
    hdrs = ["explain.h"],
    deps = [
        ":observed",
        ":replay",
        ":verdict",
        "//common/spec",
        "@env//:absl",
    ],
)

cc_library(
    name = "feeds",
    srcs = ["feeds.cc"],
    hdrs = ["feeds.h"],
    deps = [
        "//common/net",
        "@env//:absl",
        "@env//:grpc",
        "@env//:protobuf",
    ],
)

cc_library(
    name = "file_service",
    srcs = ["file_service.cc"],
    hdrs = ["file_service.h"],
    deps = [
        ":gated",
        ":parts",
        "//common",
        "//common/io",
        "//proto:file_service_grpc",
        "@env//:grpc",
    ],
)

cc_library(
    name = "gate",
    srcs = ["gate.cc"],
    hdrs = ["gate.h"],
    deps = [
        ":shared_database",
        "//common",
        "//common/io",
        "//common/net",
        "//common/spec",
        "//proto:admin_service",
        "@env//:absl",
        "@env//:crypto",
    ],
)

cc_library(
    name = "gated",
    hdrs = ["gated.h"],
    deps = [
        ":gate",
        "//common/net",
        "@env//:absl",
        "@env//:grpc",
    ],
)

cc_library(
    name = "input_store",
    srcs = ["input_store.cc"],
    hdrs = ["input_store.h"],
    deps = [
        ":shared_database",
        "//common",
        "//common/io",
        "@env//:absl",
    ],
)

cc_library(
    name = "inquiry",
    srcs = ["inquiry.cc"],
    hdrs = ["inquiry.h"],
    deps = [
        ":explain",
        ":job_store",
        ":verdict",
        "//common",
        "//common/spec",
        "@env//:absl",
        "@env//:protobuf",
    ],
)

cc_library(
    name = "job_service",
    srcs = ["job_service.cc"],
    hdrs = ["job_service.h"],
    deps = [
        ":catalogue",
        ":gated",
        ":parts",
        ":submission",
        "//common",
        "//common/net",
        "//common/spec",
        "//proto:job_service_grpc",
        "@env//:absl",
        "@env//:grpc",
        "@env//:protobuf",
    ],
)

cc_library(
    name = "job_store",
    srcs = ["job_store.cc"],
    hdrs = ["job_store.h"],
    deps = [
        ":active_job",
        ":shared_database",
        "//common",
        "//common/io",
        "//common/spec",
        "@env//:absl",
    ],
)

cc_binary(
    name = "lockstep-coordinator",
    srcs = ["main.cc"],
    deps = [
        ":server",
        "//common",
        "//common/daemon",
        "//common/net",
    ],
)

cc_library(
    name = "metrics",
    srcs = ["metrics.cc"],
    hdrs = ["metrics.h"],
    deps = [
        ":parts",
        "//common",
        "//common/daemon",
        "//common/net",
        "//common/spec",
        "@env//:absl",
        "@env//:grpc",
        "@env//:prometheus",
    ],
)

cc_library(
    name = "observed",
    srcs = ["observed.cc"],
    hdrs = ["observed.h"],
    deps = [
        "//common",
        "//proto:report",
        "@env//:absl",
    ],
)

cc_library(
    name = "pages",
    srcs = ["pages.cc"],
    hdrs = ["pages.h"],
    deps = [
        ":catalogue",
        ":gated",
        ":inquiry",
        ":metrics",
        ":parts",
        "//common",
        "//common/daemon",
        "//common/net",
        "//common/spec",
        "//display:overview",
        "//display:report",
        "@env//:absl",
        "@env//:prometheus",
    ],
)

cc_library(
    name = "parts",
    hdrs = ["parts.h"],
    deps = [
        ":checks",
        ":gate",
        ":shared_cluster",
        "//common/daemon",
    ],
)

cc_library(
    name = "placement",
    srcs = ["placement.cc"],
    hdrs = ["placement.h"],
    deps = [
        "//common",
        "//proto:job_service",
        "@env//:absl",
    ],
)

cc_library(
    name = "premises",
    hdrs = ["premises.h"],
    deps = [
        "//proto:checkpoint",
        "@env//:absl",
    ],
)

cc_library(
    name = "recovery",
    srcs = ["recovery.cc"],
    hdrs = ["recovery.h"],
    deps = [
        "//common/spec",
        "//proto:record",
        "@env//:absl",
    ],
)

cc_library(
    name = "rendezvous",
    srcs = ["rendezvous.cc"],
    hdrs = ["rendezvous.h"],
    deps = [
        "//common",
        "@env//:absl",
    ],
)

cc_library(
    name = "replay",
    srcs = ["replay.cc"],
    hdrs = ["replay.h"],
    deps = [
        ":verdict",
        "//proto:report",
    ],
)

cc_library(
    name = "reserve",
    srcs = ["reserve.cc"],
    hdrs = ["reserve.h"],
    deps = [
        "//common/io",
        "@env//:absl",
    ],
)

cc_library(
    name = "results",
    srcs = ["results.cc"],
    hdrs = ["results.h"],
    deps = [
        ":job_store",
        ":premises",
        "//common",
        "//common/formats",
        "//common/spec",
        "@env//:absl",
    ],
)

cc_library(
    name = "roster",
    srcs = ["roster.cc"],
    hdrs = ["roster.h"],
    deps = [
        ":shared_database",
        "//common",
        "//proto:record",
        "@env//:absl",
    ],
)

cc_library(
    name = "scheduler",
    srcs = ["scheduler.cc"],
    hdrs = ["scheduler.h"],
    deps = [
        ":dispatch",
        ":recovery",
        "//common",
        "//common/spec",
        "//proto:admin_service",
        "@env//:absl",
    ],
)

cc_library(
    name = "schema",
    srcs = ["schema.cc"],
    hdrs = ["schema.h"],
    deps = [
        ":database",
        "//common",
        "//common/formats",
        "//common/spec",
        "//proto:job_service",
        "@env//:absl",
    ],
)

cc_library(
    name = "server",
    srcs = ["server.cc"],
    hdrs = ["server.h"],
    deps = [
        ":admin_service",
        ":file_service",
        ":job_service",
        ":metrics",
        ":pages",
        ":schema",
        ":upkeep",
        ":worker_services",
        "//common",
        "//common/daemon",
        "//common/formats",
        "//common/net",
        "//third_party:health_descriptor",
        "@env//:absl",
        "@env//:grpc",
        "@env//:grpc_reflection",
    ],
)

cc_library(
    name = "shared_cluster",
    srcs = ["shared_cluster.cc"],
    hdrs = ["shared_cluster.h"],
    deps = [
        ":cluster",
        ":feeds",
        ":storage",
        "//common",
        "//common/net",
        "@env//:absl",
    ],
)

cc_library(
    name = "shared_database",
    srcs = ["shared_database.cc"],
    hdrs = ["shared_database.h"],
    deps = [
        ":database",
        ":reserve",
        "//common",
        "@env//:absl",
    ],
)

cc_library(
    name = "storage",
    srcs = ["storage.cc"],
    hdrs = ["storage.h"],
    deps = [
        ":input_store",
        ":premises",
        ":rendezvous",
        "//common",
        "//common/io",
        "//proto:worker_service",
    ],
)

cc_library(
    name = "submission",
    srcs = ["submission.cc"],
    hdrs = ["submission.h"],
    deps = [
        ":admission",
        ":catalogue",
        ":inquiry",
        ":parts",
        "//common",
        "//common/spec",
        "@env//:absl",
    ],
)

cc_library(
    name = "teams",
    srcs = ["teams.cc"],
    hdrs = ["teams.h"],
    deps = [
        ":shared_database",
        "//common",
        "//common/spec",
        "//proto:admin_service",
        "//proto:job_spec",
    ],
)

cc_library(
    name = "upkeep",
    srcs = ["upkeep.cc"],
    hdrs = ["upkeep.h"],
    deps = [
        ":parts",
        "//common",
        "//common/formats",
        "//common/io",
        "@env//:absl",
    ],
)

cc_library(
    name = "verdict",
    srcs = ["verdict.cc"],
    hdrs = ["verdict.h"],
    deps = [
        ":observed",
        "//common",
        "//common/spec",
        "//proto:job_service",
        "@env//:absl",
    ],
)

cc_library(
    name = "worker_services",
    srcs = ["worker_services.cc"],
    hdrs = ["worker_services.h"],
    deps = [
        ":gated",
        ":parts",
        "//common",
        "//common/net",
        "//proto:rendezvous_service_grpc",
        "//proto:worker_service_grpc",
        "@env//:absl",
        "@env//:grpc",
        "@env//:protobuf",
    ],
)
