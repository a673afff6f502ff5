load("//tools:unity.bzl", "unity_library")

package(default_visibility = ["//worker/engine:internal"])

# Reads documents and tokenizes them.
unity_library(
    name = "text",
    deps = [
        "//common",
        "//common/io",
        "@env//:absl",
        "@env//:pcre2",
        "@env//:protobuf",  # keep
        "@env//:utf8proc",
    ],
)
