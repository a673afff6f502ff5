load("@rules_cc//cc:defs.bzl", "cc_binary")
load("//tools:unity.bzl", "unity_library")

package(default_visibility = [":internal"])

# Who may use the engine's libraries that are not public.
package_group(
    name = "internal",
    packages = [
        "//",
        "//tests/...",
        "//tools/thin",
        "//worker/engine/...",
    ],
)

cc_binary(
    name = "lockstep-rank",
    deps = [":main"],
)

unity_library(
    name = "main",
    deps = [
        "//common",
        "//common/net",
        "//common/spec",
        "//proto:rank",
        "//proto:rank_grpc",
        "//proto:rendezvous_service_grpc",
        "//proto:report",
        "//worker/engine/checkpoint",
        "//worker/engine/comm",
        "//worker/engine/data",
        "//worker/engine/device",
        "//worker/engine/job",
        "//worker/engine/plan",
        "//worker/engine/portable",
        "@env//:absl",
        "@env//:grpc",
        "@env//:torch",
    ],
)
