load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["//visibility:public"])

cc_library(
    name = "daemon",
    srcs = ["daemon.cc"],
    hdrs = ["daemon.h"],
    deps = [
        ":file",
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
    name = "recording",
    hdrs = ["recording.h"],
)

cc_library(
    name = "rpc",
    srcs = ["rpc.cc"],
    hdrs = ["rpc.h"],
    deps = [
        ":lease",
        "@env//:absl",
        "@env//:grpc",
    ],
)

cc_library(
    name = "run_spec",
    srcs = ["run_spec.cc"],
    hdrs = ["run_spec.h"],
    deps = [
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
