load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library")

package(default_visibility = [
    "//:__pkg__",
    "//coordinator:__subpackages__",
    "//tests:__subpackages__",
])

cc_library(
    name = "admission",
    srcs = ["admission.cc"],
    hdrs = ["admission.h"],
    deps = [
        "//common:digest_store",
        "//common:job_plan",
        "//common:run_spec",
        "//common:status",
        "//proto:job_service",
        "@env//:absl",
        "@env//:protobuf",
    ],
)

cc_library(
    name = "cluster",
    srcs = ["cluster.cc"],
    hdrs = ["cluster.h"],
    deps = [
        ":admission",
        ":job_store",
        ":placement",
        ":rendezvous",
        ":results",
        "//common:digest_store",
        "//common:job_state",
        "//common:lease",
        "//common:run_spec",
        "//common:status",
        "//proto:worker_service",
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
        "@env//:sqlite",
    ],
)

cc_library(
    name = "file_service",
    srcs = ["file_service.cc"],
    hdrs = ["file_service.h"],
    deps = [
        "//common:digest_store",
        "//common:rpc",
        "//common:status",
        "//proto:file_service_grpc",
        "@env//:grpc",
    ],
)

cc_library(
    name = "job_service",
    srcs = ["job_service.cc"],
    hdrs = ["job_service.h"],
    deps = [
        ":cluster",
        ":job_store",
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
        ":database",
        "//common:job_state",
        "//common:status",
        "//proto:report",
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
    name = "placement",
    srcs = ["placement.cc"],
    hdrs = ["placement.h"],
    deps = [
        "//proto:job_service",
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
    name = "results",
    srcs = ["results.cc"],
    hdrs = ["results.h"],
    deps = [
        ":job_store",
        ":verdict",
        "//common:digest_store",
        "//common:manifest",
        "//common:status",
        "@env//:absl",
    ],
)

cc_library(
    name = "server",
    srcs = ["server.cc"],
    hdrs = ["server.h"],
    deps = [
        ":cluster",
        ":file_service",
        ":job_service",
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
    name = "verdict",
    srcs = ["verdict.cc"],
    hdrs = ["verdict.h"],
    deps = [
        "//common:job_plan",
        "//common:status",
        "//proto:report",
        "@env//:absl",
    ],
)

cc_library(
    name = "worker_services",
    srcs = ["worker_services.cc"],
    hdrs = ["worker_services.h"],
    deps = [
        ":cluster",
        ":rendezvous",
        "//common:rpc",
        "//proto:rendezvous_service_grpc",
        "//proto:worker_service_grpc",
        "@env//:absl",
        "@env//:grpc",
        "@env//:protobuf",
    ],
)
