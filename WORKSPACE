workspace(name = "lockstep")

load("//third_party:environment.bzl", "conda_environment", "cuda_environment")

conda_environment(name = "env")

cuda_environment(name = "cuda")

# Bazel's own tools load these three. Local forwards to the native rules avoid any download.
local_repository(
    name = "bazel_skylib",
    path = "third_party/bazel_skylib",
)

local_repository(
    name = "rules_cc",
    path = "third_party/rules_cc",
)

local_repository(
    name = "rules_python",
    path = "third_party/rules_python",
)
