load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["//visibility:public"])

cc_library(
    name = "access",
    srcs = ["access.cc"],
    hdrs = ["access.h"],
    deps = [
        ":address",
        ":file",
        ":lease",
        ":rpc",
        ":status",
        "@env//:absl",
        "@env//:grpc",
    ],
)

cc_library(
    name = "address",
    srcs = ["address.cc"],
    hdrs = ["address.h"],
    deps = [
        ":status",
        "@env//:absl",
    ],
)

cc_library(
    name = "certificate",
    srcs = ["certificate.cc"],
    hdrs = ["certificate.h"],
    deps = [
        ":file",
        ":log",
        ":status",
        "@env//:absl",
        "@env//:crypto",
        "@env//:grpc",
        "@env//:ssl",
    ],
)

cc_library(
    name = "daemon",
    srcs = ["daemon.cc"],
    hdrs = ["daemon.h"],
    deps = [
        ":file",
        ":log",
        ":openssl",
        "@env//:absl",
    ],
)

cc_library(
    name = "digest",
    srcs = ["digest.cc"],
    hdrs = ["digest.h"],
    deps = [
        ":file",
        ":status",
        "@env//:absl",
        "@env//:crypto",
    ],
)

cc_library(
    name = "digest_store",
    srcs = ["digest_store.cc"],
    hdrs = ["digest_store.h"],
    deps = [
        ":digest",
        ":file",
        ":status",
        "@env//:absl",
    ],
)

cc_library(
    name = "failure",
    hdrs = ["failure.h"],
    deps = [
        ":text",
        "//proto:report",
    ],
)

cc_library(
    name = "file",
    srcs = ["file.cc"],
    hdrs = ["file.h"],
    deps = [
        ":status",
        "@env//:absl",
    ],
)

cc_library(
    name = "file_client",
    srcs = ["file_client.cc"],
    hdrs = ["file_client.h"],
    deps = [
        ":file",
        ":rpc",
        ":status",
        "//proto:file_service_grpc",
        "@env//:absl",
        "@env//:grpc",
    ],
)

cc_library(
    name = "flags",
    hdrs = ["flags.h"],
    deps = [
        ":access",
        ":log",
        "@env//:absl",
    ],
)

cc_library(
    name = "http_server",
    srcs = ["http_server.cc"],
    hdrs = ["http_server.h"],
    deps = [
        ":address",
        ":certificate",
        ":status",
        "@env//:absl",
        "@env//:ssl",
    ],
)

cc_library(
    name = "job_inputs",
    srcs = ["job_inputs.cc"],
    hdrs = ["job_inputs.h"],
    deps = [
        ":file",
        ":image_folder",
        ":model_folder",
        ":run_spec",
        ":status",
        "//proto:rank",
        "@env//:absl",
    ],
)

cc_library(
    name = "job_plan",
    srcs = ["job_plan.cc"],
    hdrs = ["job_plan.h"],
    deps = [
        ":recording",
        ":run_spec",
        ":status",
        "//proto:job_spec",
        "@env//:absl",
        "@env//:protobuf",
    ],
)

cc_library(
    name = "job_state",
    hdrs = ["job_state.h"],
    deps = [
        "//proto:job",
        "@env//:absl",
    ],
)

cc_library(
    name = "json",
    srcs = ["json.cc"],
    hdrs = ["json.h"],
    deps = [
        ":status",
        "@env//:absl",
    ],
)

cc_library(
    name = "lease",
    hdrs = ["lease.h"],
    deps = ["@env//:absl"],
)

cc_library(
    name = "log",
    srcs = ["log.cc"],
    hdrs = ["log.h"],
    deps = ["@env//:absl"],
)

cc_library(
    name = "manifest",
    srcs = ["manifest.cc"],
    hdrs = ["manifest.h"],
    deps = [
        ":digest",
        ":safetensors",
        ":status",
        ":stripe",
        ":version",
        "//proto:checkpoint",
        "@env//:absl",
    ],
)

cc_library(
    name = "names",
    srcs = ["names.cc"],
    hdrs = ["names.h"],
    deps = [
        ":status",
        "@env//:absl",
    ],
)

cc_library(
    name = "openssl",
    hdrs = ["openssl.h"],
    deps = ["@env//:crypto"],
)

cc_library(
    name = "operator_text",
    hdrs = ["operator_text.h"],
    deps = [
        "//proto:job",
        "@env//:absl",
    ],
)

cc_library(
    name = "proto_time",
    hdrs = ["proto_time.h"],
    deps = [
        "@env//:absl",
        "@env//:protobuf",
    ],
)

cc_library(
    name = "rank_program",
    srcs = ["rank_program.cc"],
    hdrs = ["rank_program.h"],
    deps = [
        ":status",
        ":subprocess",
        "//proto:rank",
        "@env//:absl",
    ],
)

cc_library(
    name = "recording",
    hdrs = ["recording.h"],
)

cc_library(
    name = "rpc",
    hdrs = ["rpc.h"],
    deps = [
        "@env//:absl",
        "@env//:grpc",
    ],
)

cc_library(
    name = "run_spec",
    srcs = ["run_spec.cc"],
    hdrs = ["run_spec.h"],
    deps = [
        ":names",
        ":proto_time",
        ":ranges",
        ":recording",
        ":status",
        ":vision_spec",
        "//proto:job_spec",
        "@env//:absl",
    ],
)

cc_library(
    name = "safetensors",
    srcs = ["safetensors.cc"],
    hdrs = ["safetensors.h"],
    deps = [
        ":file",
        ":json",
        ":status",
        "@env//:absl",
    ],
)

cc_library(
    name = "scrape",
    srcs = ["scrape.cc"],
    hdrs = ["scrape.h"],
    deps = [
        ":http_server",
        ":version",
        "@env//:prometheus",
    ],
)

cc_library(
    name = "sketched_steps",
    hdrs = ["sketched_steps.h"],
)

cc_library(
    name = "spelling",
    srcs = ["spelling.cc"],
    hdrs = ["spelling.h"],
    deps = ["@env//:absl"],
)

cc_library(
    name = "state_folder",
    hdrs = ["state_folder.h"],
)

cc_library(
    name = "status",
    hdrs = ["status.h"],
    deps = ["@env//:absl"],
)

cc_library(
    name = "stripe",
    hdrs = ["stripe.h"],
)

cc_library(
    name = "subprocess",
    srcs = ["subprocess.cc"],
    hdrs = ["subprocess.h"],
    deps = [
        ":file",
        ":status",
        "@env//:absl",
    ],
)

cc_library(
    name = "text",
    hdrs = ["text.h"],
    deps = ["@env//:protobuf"],
)

cc_library(
    name = "version",
    hdrs = ["version.h"],
)

cc_library(
    name = "ranges",
    hdrs = ["ranges.h"],
    deps = [":status"],
)

cc_library(
    name = "vision_spec",
    srcs = ["vision_spec.cc"],
    hdrs = ["vision_spec.h"],
    deps = [
        ":ranges",
        "//proto:job_spec",
        "@env//:absl",
    ],
)

cc_library(
    name = "model_folder",
    srcs = ["model_folder.cc"],
    hdrs = ["model_folder.h"],
    deps = [
        ":file",
        ":manifest",
        ":status",
        "@env//:absl",
    ],
)

cc_library(
    name = "image_folder",
    srcs = ["image_folder.cc"],
    hdrs = ["image_folder.h"],
    deps = [
        ":file",
        ":status",
        ":text",
        "@env//:absl",
        "@env//:zip",
    ],
)
