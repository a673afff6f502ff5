"""Compiles a library's sources as one translation unit, which is known as a unity build.

Most of the time that a source file takes goes into parsing the headers of LibTorch, gRPC and
Protocol Buffers, and into instantiating their templates. A folder pays for that once. In return,
the names in the anonymous namespaces of one folder must differ.
"""

load("@rules_cc//cc:defs.bzl", "cc_library")

# For a library with numeric loops. These let the compiler vectorise, and change no result.
LOOP_COPTS = [
    "-O3",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fno-strict-aliasing",
    "-fopenmp-simd",
]

def _unit(ctx):
    out = ctx.actions.declare_file(ctx.label.name + ".cc")
    line = '#include "{}/{}"  // NOLINT(bugprone-suspicious-include)\n'
    ctx.actions.write(out, "".join([line.format(source.owner.package, source.owner.name) for source in ctx.files.srcs]))
    return [DefaultInfo(files = depset([out]))]

_unity_unit = rule(implementation = _unit, attrs = {"srcs": attr.label_list(allow_files = [".cc"])})

def unity_library(name, srcs = None, hdrs = None, exclude = [], copts = [], **attributes):
    """A `cc_library` that is compiled as one unit, and linked whole.

    Args:
      name: The library.
      srcs: Its .cc files; by default all of the folder's.
      hdrs: Its headers; by default all of the folder's.
      exclude: Files that those defaults leave out, as they belong to another target.
      copts: As for `cc_library`.
      **attributes: Any others of `cc_library`.
    """
    srcs = native.glob(["*.cc"], exclude = exclude) if srcs == None else srcs
    hdrs = native.glob(["*.h"], exclude = exclude, allow_empty = True) if hdrs == None else hdrs
    private = {"testonly": attributes.get("testonly"), "visibility": ["//visibility:private"]}
    _unity_unit(name = name + ".unity", srcs = srcs, **private)

    # As an implementation dependency, a changed source rebuilds no library that uses this one.
    cc_library(name = name + ".sources", textual_hdrs = srcs, **private)
    cc_library(
        name = name,
        srcs = [name + ".unity"],
        hdrs = hdrs,
        # GCC takes an included source for a header, where an anonymous type would be a mistake.
        copts = copts + ["-Wno-subobject-linkage"],
        implementation_deps = [name + ".sources"],
        # Many sources only register operators as the program loads.
        alwayslink = True,
        **attributes
    )
