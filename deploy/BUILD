filegroup(
    name = "files",
    srcs = glob(
        ["**"],
        exclude = ["BUILD"],
    ),
    visibility = ["//visibility:public"],
)
