load("//tools:unity.bzl", "unity_library")

# The running server around the cluster: gRPC services, HTTP pages, tokens, threads and real time.
unity_library(
    name = "api",
    visibility = [
        "//coordinator:__subpackages__",
        "//tests/coordinator:__subpackages__",
    ],
    deps = [
        "//common",
        "//common/daemon",
        "//common/formats",
        "//common/io",
        "//common/net",
        "//common/spec",
        "//common/transfer",
        "//coordinator/cluster",
        "//coordinator/files",
        "//coordinator/store",
        "//coordinator/verdict",
        "//display",
        "//proto:admin_service",
        "//proto:admin_service_grpc",
        "//proto:file_service_grpc",
        "//proto:job_service_grpc",
        "//proto:rendezvous_service_grpc",
        "//proto:worker_service",
        "//proto:worker_service_grpc",
        "@env//:absl",
        "@env//:crypto",
        "@env//:grpc",
        "@env//:grpc_reflection",  # keep
        "@env//:prometheus",
        "@env//:protobuf",
    ],
)
