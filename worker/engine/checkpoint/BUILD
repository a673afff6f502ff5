load("//tools:unity.bzl", "unity_library")

package(default_visibility = ["//worker/engine:internal"])

# Saves and restores a session's state, each rank its own shards.
unity_library(
    name = "checkpoint",
    deps = [
        "//common",
        "//common/formats",
        "//common/io",
        "//proto:checkpoint",
        "//worker/engine/files",
        "//worker/engine/train",
        "@env//:absl",
    ],
)
