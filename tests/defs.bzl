"""What the C++ tests share."""

load("@rules_cc//cc:defs.bzl", "cc_test")
load("//tools:unity.bzl", "unity_library")

# The code under test is optimised as it ships; the tests themselves only need to compile fast.
TEST_COPTS = [
    "-O0",
    "-U_FORTIFY_SOURCE",
]

def unity_test(name, deps, srcs = None, size = "small", data = []):
    """One GoogleTest program from several files, and the library `NAME.cases` that holds its tests.

    Args:
      name: The test.
      deps: What it needs besides GoogleTest.
      srcs: Its files; by default all `*_test.cc` of the folder.
      size: As for `cc_test`.
      data: As for `cc_test`.
    """
    unity_library(
        name = name + ".cases",
        testonly = True,
        srcs = native.glob(["*_test.cc"]) if srcs == None else srcs,
        hdrs = native.glob(["*.h"], allow_empty = True) if srcs == None else [],
        copts = TEST_COPTS,
        deps = deps + ["@env//:gtest"],
    )
    cc_test(name = name, size = size, data = data, deps = [name + ".cases"])

def _headers_of(ctx):
    return [CcInfo(compilation_context = ctx.attr.library[CcInfo].compilation_context)]

headers_of = rule(
    doc = "Offers the headers of a library and of its dependencies, and links none of their code.",
    implementation = _headers_of,
    attrs = {"library": attr.label(providers = [CcInfo])},
)
