load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = [
    "//:__pkg__",
    "//tests:__subpackages__",
    "//worker/engine:__subpackages__",
])

cc_library(
    name = "auditor",
    srcs = ["auditor.cc"],
    hdrs = ["auditor.h"],
    deps = [
        ":feeder",
        ":session",
        ":task",
        ":task_session",
        ":tracer",
        "//common",
        "//common/spec",
        "//worker/engine/comm:activity",
        "//worker/engine/comm:bytes",
        "//worker/engine/device",
        "@env//:absl",
        "@env//:torch",
    ],
)

cc_library(
    name = "axes",
    hdrs = ["axes.h"],
)

cc_library(
    name = "background_writer",
    srcs = ["background_writer.cc"],
    hdrs = ["background_writer.h"],
    deps = [
        ":inventory",
        "@env//:absl",
    ],
)

cc_library(
    name = "buffers",
    srcs = ["buffers.cc"],
    hdrs = ["buffers.h"],
    deps = [
        "//worker/engine/graph:call",
        "//worker/engine/mesh:distributed_tensor",
        "//worker/engine/schedule:deal",
        "@env//:torch",
    ],
)

cc_library(
    name = "checkpoint",
    srcs = ["checkpoint.cc"],
    hdrs = ["checkpoint.h"],
    deps = [
        ":inventory",
        "//common",
        "//common/formats",
        "//common/io",
        "//proto:checkpoint",
        "//worker/engine/files:array",
        "//worker/engine/files:sharded",
        "@env//:absl",
    ],
)

cc_library(
    name = "executor",
    srcs = ["executor.cc"],
    hdrs = ["executor.h"],
    deps = [
        ":layer_tracker",
        ":link",
        ":parameters",
        ":reducer",
        ":wave",
        "//worker/engine/comm:span",
        "//worker/engine/kernels",
        "@env//:torch",
    ],
)

cc_library(
    name = "inventory",
    srcs = ["inventory.cc"],
    hdrs = ["inventory.h"],
    deps = [
        ":session",
        "//worker/engine/observe:observer",
        "@env//:absl",
    ],
)

cc_library(
    name = "layout",
    hdrs = ["layout.h"],
    deps = ["@env//:torch"],
)

cc_library(
    name = "link",
    srcs = ["link.cc"],
    hdrs = ["link.h"],
    deps = [
        ":layout",
        "//worker/engine/comm:bytes",
        "//worker/engine/comm:communicator",
        "@env//:torch",
    ],
)

cc_library(
    name = "load_model",
    srcs = ["load_model.cc"],
    hdrs = ["load_model.h"],
    deps = [
        "//common",
        "//proto:job_spec",
        "//worker/engine/archive:import",
        "//worker/engine/files:inputs",
        "//worker/engine/models:globs",
        "//worker/engine/models:layers",
        "//worker/engine/models:model",
        "//worker/engine/models:transformers",
        "//worker/engine/models:vision",
        "//worker/engine/models:weights",
        "@env//:absl",
    ],
)

cc_library(
    name = "optimizer",
    srcs = ["optimizer.cc"],
    hdrs = ["optimizer.h"],
    deps = [
        ":parameters",
        ":recipe",
        "//proto:job_spec",
        "//worker/engine/kernels",
        "@env//:torch",
    ],
)

cc_library(
    name = "parameters",
    srcs = ["parameters.cc"],
    hdrs = ["parameters.h"],
    deps = [
        ":axes",
        "//worker/engine/graph:flow",
        "//worker/engine/mesh:distributed_tensor",
        "//worker/engine/schedule",
        "@env//:torch",
    ],
)

cc_library(
    name = "profiler",
    srcs = ["profiler.cc"],
    hdrs = ["profiler.h"],
    deps = [
        "//common",
        "//proto:job",
        "@env//:absl",
        "@env//:torch",
    ],
)

cc_library(
    name = "recipe",
    srcs = ["recipe.cc"],
    hdrs = ["recipe.h"],
    deps = [
        "//common",
        "//proto:job_spec",
        "//worker/engine/graph:signature",
        "//worker/engine/models:globs",
        "@env//:absl",
    ],
)

cc_library(
    name = "recording",
    srcs = ["recording.cc"],
    hdrs = ["recording.h"],
    deps = [
        ":task",
        "//common",
        "//common/formats",
        "//proto:report",
        "@env//:absl",
    ],
)

cc_library(
    name = "reducer",
    srcs = [
        "native_reducer.cc",
        "ordered_reducer.cc",
    ],
    hdrs = ["reducer.h"],
    deps = [
        ":axes",
        "//worker/engine/mesh",
        "//worker/engine/mesh:ordered_scatter",
        "//worker/engine/schedule",
        "@env//:torch",
    ],
)

cc_library(
    name = "replayer",
    srcs = ["replayer.cc"],
    hdrs = ["replayer.h"],
    deps = [
        ":executor",
        "//worker/engine/comm:span",
        "@env//:absl",
    ],
)

cc_library(
    name = "session",
    srcs = ["session.cc"],
    hdrs = ["session.h"],
    deps = [
        ":axes",
        ":buffers",
        ":executor",
        ":optimizer",
        ":replayer",
        ":savers",
        ":scaler",
        ":tracer",
        "//common",
        "//worker/engine/comm:span",
        "//worker/engine/graph:attention",
        "//worker/engine/kernels",
        "//worker/engine/observe:measure",
        "//worker/engine/partition",
        "@env//:absl",
        "@env//:torch",
    ],
)

cc_library(
    name = "step_observer",
    srcs = ["step_observer.cc"],
    hdrs = ["step_observer.h"],
    deps = [
        ":inventory",
        ":tracer",
        "//common/spec",
    ],
)

cc_library(
    name = "task",
    srcs = ["task.cc"],
    hdrs = ["task.h"],
    deps = [
        ":load_model",
        ":recipe",
        ":savers",
        "//common",
        "//common/spec",
        "//proto:job_spec",
        "//worker/engine/data:samples",
        "//worker/engine/graph:gpu_limits",
        "//worker/engine/partition",
        "//worker/engine/partition:stages",
        "//worker/engine/schedule:deal",
        "@env//:absl",
    ],
)

cc_library(
    name = "task_session",
    srcs = ["task_session.cc"],
    hdrs = ["task_session.h"],
    deps = [
        ":axes",
        ":session",
        ":task",
        "//common",
        "//worker/engine/device:gpus",
        "@env//:absl",
    ],
)

cc_library(
    name = "tracer",
    srcs = ["tracer.cc"],
    hdrs = ["tracer.h"],
    deps = [
        "//proto:report",
        "//worker/engine/kernels",
        "//worker/engine/partition",
        "@env//:absl",
        "@env//:torch",
    ],
)

cc_library(
    name = "wave",
    srcs = ["wave.cc"],
    hdrs = ["wave.h"],
    deps = [
        ":layer_tracker",
        ":layout",
        ":tracer",
        "//worker/engine/graph:call",
        "//worker/engine/graph:flow",
        "@env//:torch",
    ],
)

cc_library(
    name = "trainer",
    srcs = ["trainer.cc"],
    hdrs = ["trainer.h"],
    deps = [
        ":auditor",
        ":axes",
        ":background_writer",
        ":checkpoint",
        ":feeder",
        ":inventory",
        ":layer_tracker",
        ":profiler",
        ":step_observer",
        ":task",
        ":task_session",
        "//common",
        "//common/io",
        "//common/net",
        "//proto:report",
        "//worker/engine/comm:activity",
        "//worker/engine/comm:span",
        "//worker/engine/device",
        "//worker/engine/files:sharded",
        "//worker/engine/mesh",
        "//worker/engine/partition:stages",
        "@env//:absl",
    ],
)

cc_library(
    name = "feeder",
    srcs = ["feeder.cc"],
    hdrs = ["feeder.h"],
    deps = [
        ":session",
        ":task",
        "//common",
        "//worker/engine/comm:span",
        "//worker/engine/data:order",
        "@env//:torch",
    ],
)

cc_library(
    name = "layer_tracker",
    srcs = ["layer_tracker.cc"],
    hdrs = ["layer_tracker.h"],
    deps = [
        "//proto:job",
        "//worker/engine/device",
        "//worker/engine/graph:call",
        "@env//:torch",
    ],
)

cc_library(
    name = "savers",
    srcs = ["savers.cc"],
    hdrs = ["savers.h"],
    deps = [
        "//common",
        "//worker/engine/graph:autocast",
        "//worker/engine/graph:flow",
        "//worker/engine/schedule:buckets",
        "@env//:absl",
    ],
)

cc_library(
    name = "scaler",
    hdrs = ["scaler.h"],
)
