load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library")
load("//tools:unity.bzl", "unity_library")

package(default_visibility = [
    "//:__pkg__",
    "//tests:__subpackages__",
    "//tools/thin:__pkg__",
])

# The command line: job files, the calls to a coordinator, exports and backups.
unity_library(
    name = "client",
    srcs = glob(
        ["**/*.cc"],
        exclude = ["main.cc"],
    ),
    hdrs = glob(["**/*.h"]),
    deps = [
        ":foreign_keys_yaml",
        "//common",
        "//common/formats",
        "//common/io",
        "//common/net",
        "//common/spec",
        "//common/transfer",
        "//display",
        "//proto:admin_service",
        "//proto:admin_service_grpc",
        "//proto:job",
        "//proto:job_service",
        "//proto:job_service_grpc",
        "//proto:job_spec",
        "//proto:rank",
        "//third_party:tensorboard_event",  # keep
        "@env//:absl",
        "@env//:protobuf",
        "@env//:yaml",
    ],
)

genrule(
    name = "embed_foreign_keys",
    srcs = ["job/foreign_keys.yaml"],
    outs = ["foreign_keys_yaml.h"],
    cmd = """(echo 'inline constexpr char kForeignKeysYaml[] = R"yaml('; cat $<; echo ')yaml";') >$@""",
)

cc_library(
    name = "foreign_keys_yaml",
    hdrs = ["foreign_keys_yaml.h"],
)

cc_binary(
    name = "lockstep",
    srcs = ["main.cc"],
    deps = [":client"],
)
