package(default_visibility = ["//visibility:public"])

config_setting(
    name = "cuda",
    define_values = {"cuda": "true"},
)

config_setting(
    name = "wheel",
    define_values = {"wheel": "true"},
)

exports_files([
    "list_libraries.sh",
    "run_from_checkout.sh",
])
