package(default_visibility = ["//visibility:public"])

config_setting(
    name = "cuda",
    define_values = {"cuda": "true"},
)

exports_files(["run_from_checkout.sh"])
