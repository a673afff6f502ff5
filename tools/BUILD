package(default_visibility = ["//visibility:public"])

config_setting(
    name = "cuda",
    define_values = {"cuda": "true"},
)

exports_files([
    "list_libraries.sh",
    "run_from_checkout.sh",
])

constraint_setting(name = "availability")

# No platform has this, so a target that asks for it is skipped.
constraint_value(
    name = "unavailable",
    constraint_setting = ":availability",
)
