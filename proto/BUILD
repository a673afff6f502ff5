load("//tools:proto.bzl", "proto_cc_library")

package(default_visibility = ["//visibility:public"])

proto_cc_library(name = "job_spec")

proto_cc_library(
    name = "job",
    imports = [
        "checkpoint",
        "job_spec",
    ],
)

proto_cc_library(
    name = "checkpoint",
    imports = ["job_spec"],
)

proto_cc_library(
    name = "plan",
    imports = ["job_spec"],
)

RESOURCES = [
    "checkpoint",
    "job",
    "job_spec",
]

proto_cc_library(
    name = "report",
    imports = RESOURCES,
)

proto_cc_library(
    name = "job_service",
    imports = RESOURCES + ["plan"],
    service = True,
)

proto_cc_library(
    name = "admin_service",
    service = True,
)

proto_cc_library(
    name = "file_service",
    service = True,
)

proto_cc_library(
    name = "worker_service",
    imports = RESOURCES + [
        "job_service",
        "plan",
        "report",
    ],
    service = True,
)

proto_cc_library(
    name = "record",
    imports = RESOURCES + [
        "job_service",
        "plan",
        "report",
        "worker_service",
    ],
)

proto_cc_library(
    name = "rendezvous_service",
    service = True,
)

proto_cc_library(
    name = "rank",
    imports = RESOURCES + [
        "plan",
        "report",
    ],
    service = True,
)
