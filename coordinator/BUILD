load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library")

package(default_visibility = [
    "//:__pkg__",
    "//coordinator:__subpackages__",
    "//tests:__subpackages__",
])

cc_library(
    name = "active_job",
    srcs = ["active_job.cc"],
    hdrs = ["active_job.h"],
    deps = [
        "//common:failure",
        "//common:job_plan",
        "//common:job_state",
        "//common:run_spec",
        "//proto:record",
        "@env//:absl",
        "@env//:protobuf",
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
        "//common:run_spec",
        "//common:status",
        "//proto:job_service",
        "@env//:absl",
        "@env//:protobuf",
    ],
)

cc_library(
    name = "cluster",
    srcs = [
        "cluster.cc",
        "cluster_advance.cc",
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
        "//common:failure",
        "//common:job_state",
        "//common:lease",
        "//common:proto_time",
        "//common:run_spec",
        "//common:status",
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
    name = "file_service",
    srcs = ["file_service.cc"],
    hdrs = ["file_service.h"],
    deps = [
        ":job_store",
        ":storage",
        "//common:rpc",
        "//common:status",
        "//proto:file_service_grpc",
        "@env//:grpc",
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
        ":inquiry",
        ":job_store",
        ":shared_cluster",
        ":storage",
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
        ":database",
        ":reserve",
        "//common:job_state",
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
        "//common:version",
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
    name = "placement",
    srcs = ["placement.cc"],
    hdrs = ["placement.h"],
    deps = [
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
        ":job_store",
        "//common:proto_time",
        "//common:status",
        "@env//:absl",
    ],
)

cc_library(
    name = "schema",
    srcs = ["schema.cc"],
    hdrs = ["schema.h"],
    deps = [
        ":database",
        "//common:manifest",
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
        ":file_service",
        ":job_service",
        ":schema",
        ":worker_services",
        "//common:daemon",
        "//common:lease",
        "//common:rpc",
        "//common:status",
        "//third_party:health_descriptor",
        "@env//:absl",
        "@env//:grpc",
        "@env//:grpc_reflection",
    ],
)

cc_library(
    name = "shared_cluster",
    hdrs = ["shared_cluster.h"],
    deps = [
        ":cluster",
        ":storage",
        "//common:lease",
        "@env//:absl",
    ],
)

cc_library(
    name = "storage",
    srcs = ["storage.cc"],
    hdrs = ["storage.h"],
    deps = [
        ":premises",
        ":rendezvous",
        "//common:digest",
        "//common:digest_store",
        "//common:status",
        "//proto:worker_service",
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
        ":rendezvous",
        ":shared_cluster",
        ":storage",
        "//common:rpc",
        "//common:status",
        "//proto:rendezvous_service_grpc",
        "//proto:worker_service_grpc",
        "@env//:absl",
        "@env//:grpc",
        "@env//:protobuf",
    ],
)
