load("//tools:unity.bzl", "unity_library")

# The layouts of the files and folders that more than one program reads.
unity_library(
    name = "formats",
    visibility = ["//visibility:public"],
    deps = [
        "//common",
        "//common/io",
        "//proto:checkpoint",
        "@env//:absl",
        "@env//:zip",
    ],
)

# A test holds the Python client to the list of files in it.
exports_files(
    ["model_folder.cc"],
    visibility = ["//tests/system:__pkg__"],
)
