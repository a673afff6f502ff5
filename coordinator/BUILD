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
        "//common:failure",
        "//common:job_plan",
        "//common:job_state",
        "//common:log",
        "//common:run_spec",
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
        "//common:proto_time",
        "//common:status",
        "//common:version",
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
        "//common:job_plan",
        "//common:job_state",
        "//common:names",
        "//common:run_spec",
        "//common:status",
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
        "//common:job_state",
        "//common:status",
    ],
)

cc_library(
    name = "checks",
    srcs = ["checks.cc"],
    hdrs = ["checks.h"],
    deps = [
        ":feeds",
        "//common:file",
        "//common:run_spec",
        "//common:status",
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
        "//common:failure",
        "//common:job_state",
        "//common:lease",
        "//common:log",
        "//common:proto_time",
        "//common:run_spec",
        "//common:status",
        "//common:text",
        "@env//:absl",
        "@env//:protobuf",
    ],
)

cc_library(
    name = "database",
    srcs = ["database.cc"],
    hdrs = ["database.h"],
    deps = [
        "//common:file",
        "//common:status",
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
        "//common:job_plan",
        "//common:run_spec",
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
        "//common:operator_text",
        "//common:run_spec",
        "@env//:absl",
    ],
)

cc_library(
    name = "feeds",
    srcs = ["feeds.cc"],
    hdrs = ["feeds.h"],
    deps = [
        "//common:rpc",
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
        "//common:digest",
        "//common:status",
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
        "//common:access",
        "//common:digest",
        "//common:lease",
        "//common:log",
        "//common:names",
        "//common:proto_time",
        "//common:status",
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
        "//common:rpc",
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
        "//common:digest_store",
        "//common:status",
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
        "//common:job_plan",
        "//common:job_state",
        "//common:run_spec",
        "//common:sketched_steps",
        "//common:status",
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
        "//common:job_state",
        "//common:rpc",
        "//common:status",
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
        "//common:job_state",
        "//common:json",
        "//common:proto_time",
        "//common:status",
        "@env//:absl",
    ],
)

cc_binary(
    name = "lockstep-coordinator",
    srcs = ["main.cc"],
    deps = [
        ":server",
        "//common:daemon",
        "//common:flags",
        "//common:version",
    ],
)

cc_library(
    name = "metrics",
    srcs = ["metrics.cc"],
    hdrs = ["metrics.h"],
    deps = [
        ":parts",
        "//common:http_server",
        "//common:job_state",
        "//common:lease",
        "//common:proto_time",
        "//common:scrape",
        "//common:status",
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
        "//common:status",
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
        "//common:address",
        "//common:http_server",
        "//common:job_state",
        "//common:status",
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
        "//common:certificate",
    ],
)

cc_library(
    name = "placement",
    srcs = ["placement.cc"],
    hdrs = ["placement.h"],
    deps = [
        "//common:text",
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
        "//common:run_spec",
        "//proto:record",
        "@env//:absl",
    ],
)

cc_library(
    name = "rendezvous",
    srcs = ["rendezvous.cc"],
    hdrs = ["rendezvous.h"],
    deps = [
        "//common:status",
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
        "//common:file",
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
        "//common:job_state",
        "//common:manifest",
        "//common:run_spec",
        "//common:status",
        "@env//:absl",
    ],
)

cc_library(
    name = "roster",
    srcs = ["roster.cc"],
    hdrs = ["roster.h"],
    deps = [
        ":shared_database",
        "//common:proto_time",
        "//common:status",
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
        "//common:job_state",
        "//common:run_spec",
        "//common:text",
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
        "//common:job_state",
        "//common:manifest",
        "//common:proto_time",
        "//common:status",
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
        "//common:address",
        "//common:daemon",
        "//common:lease",
        "//common:rpc",
        "//common:state_folder",
        "//common:status",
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
        "//common:lease",
        "//common:status",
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
        "//common:status",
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
        "//common:digest",
        "//common:status",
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
        "//common:job_plan",
        "//common:proto_time",
        "//common:status",
        "@env//:absl",
    ],
)

cc_library(
    name = "teams",
    srcs = ["teams.cc"],
    hdrs = ["teams.h"],
    deps = [
        ":shared_database",
        "//common:names",
        "//common:run_spec",
        "//common:status",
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
        "//common:digest",
        "//common:log",
        "//common:proto_time",
        "//common:state_folder",
        "//common:status",
        "@env//:absl",
    ],
)

cc_library(
    name = "verdict",
    srcs = ["verdict.cc"],
    hdrs = ["verdict.h"],
    deps = [
        ":observed",
        "//common:sketched_steps",
        "//common:status",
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
        "//common:rpc",
        "//common:status",
        "//proto:rendezvous_service_grpc",
        "//proto:worker_service_grpc",
        "@env//:absl",
        "@env//:grpc",
        "@env//:protobuf",
    ],
)
