load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = [
    "//client:__pkg__",
    "//coordinator:__pkg__",
])

cc_library(
    name = "charts",
    srcs = ["charts.cc"],
    hdrs = ["charts.h"],
    deps = [
        ":html",
        "//proto:job_service",
        "@env//:absl",
    ],
)

cc_library(
    name = "cluster_text",
    srcs = ["cluster_text.cc"],
    hdrs = ["cluster_text.h"],
    deps = [
        ":table",
        ":units",
        "//proto:admin_service",
        "//proto:job_service",
        "@env//:absl",
    ],
)

cc_library(
    name = "format",
    srcs = ["format.cc"],
    hdrs = ["format.h"],
    deps = [
        ":table",
        ":units",
        "//common/spec",
        "//proto:job_service",
        "//proto:plan",
        "@env//:absl",
        "@env//:protobuf",
    ],
)

cc_library(
    name = "html",
    hdrs = ["html.h"],
    deps = ["@env//:absl"],
)

cc_library(
    name = "overview",
    srcs = ["overview.cc"],
    hdrs = ["overview.h"],
    deps = [
        ":cluster_text",
        ":format",
        ":html",
        ":units",
        "//common/spec",
        "//proto:job_service",
        "@env//:absl",
    ],
)

cc_library(
    name = "report",
    srcs = ["report.cc"],
    hdrs = ["report.h"],
    deps = [
        ":charts",
        ":format",
        ":html",
        ":units",
        "//common",
        "//common/spec",
        "//proto:job_service",
        "@env//:absl",
    ],
)

cc_library(
    name = "table",
    srcs = ["table.cc"],
    hdrs = ["table.h"],
    deps = ["@env//:absl"],
)

cc_library(
    name = "units",
    hdrs = ["units.h"],
    deps = [
        "@env//:absl",
        "@env//:protobuf",
    ],
)
