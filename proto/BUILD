load("//tools:proto.bzl", "proto_cc_libraries")

package(default_visibility = ["//visibility:public"])

SERVICES = [
    "admin_service",
    "file_service",
    "job_service",
    "rank",
    "rendezvous_service",
    "worker_service",
]

proto_cc_libraries(
    name = "v1",
    files = SERVICES + [
        "checkpoint",
        "job",
        "job_spec",
        "plan",
        "record",
        "report",
    ],
    services = SERVICES,
)
