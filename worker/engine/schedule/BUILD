load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = [
    "//:__pkg__",
    "//tests:__subpackages__",
    "//worker/engine:__subpackages__",
])

cc_library(
    name = "buckets",
    srcs = ["buckets.cc"],
    hdrs = ["buckets.h"],
    deps = ["//worker/engine/kernels:formulas"],
)

cc_library(
    name = "deal",
    srcs = ["deal.cc"],
    hdrs = ["deal.h"],
    deps = [":tree_sum"],
)

cc_library(
    name = "pipeline",
    srcs = ["pipeline.cc"],
    hdrs = ["pipeline.h"],
    deps = [":schedule"],
)

cc_library(
    name = "schedule",
    srcs = ["schedule.cc"],
    hdrs = ["schedule.h"],
    deps = [
        ":buckets",
        ":deal",
    ],
)

cc_library(
    name = "tree_sum",
    hdrs = ["tree_sum.h"],
)
