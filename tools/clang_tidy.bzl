"""Runs clang-tidy on each translation unit as a Bazel action, so that its result is cached."""

load("@env//:paths.bzl", "PREFIX")

def _clang_tidy(target, ctx):
    if not ctx.rule.kind.startswith("cc_") or "generated" in ctx.rule.attr.tags:
        return []
    libraries = [target] + getattr(ctx.rule.attr, "implementation_deps", [])
    context = cc_common.merge_compilation_contexts(
        compilation_contexts = [library[CcInfo].compilation_context for library in libraries],
    )
    flags = ["-std=c++20", "--gcc-toolchain=" + PREFIX, "--target=x86_64-conda-linux-gnu"]
    flags += ["--sysroot={}/x86_64-conda-linux-gnu/sysroot".format(PREFIX), "-isystem" + PREFIX + "/include"]
    flags += ["-D" + name for name in context.defines.to_list() + ctx.rule.attr.local_defines]
    flags += ["-iquote" + path for path in context.quote_includes.to_list()]
    flags += ["-isystem" + path for path in context.system_includes.to_list()]
    flags += [flag for flag in ctx.rule.attr.copts if flag.startswith("-i")]
    stamps = []
    for source in ctx.rule.files.srcs:
        if source.extension != "cc":
            continue
        stamp = ctx.actions.declare_file("{}.{}.tidy".format(target.label.name, source.basename))
        ctx.actions.run_shell(
            command = '"${@:2}" >"$1" 2>&1 || { cat "$1"; exit 1; }',
            arguments = [stamp.path, PREFIX + "/bin/clang-tidy", "--quiet", source.path, "--"] + flags,
            inputs = depset([source, ctx.file._settings], transitive = [context.headers]),
            outputs = [stamp],
            mnemonic = "ClangTidy",
            progress_message = "Checking " + source.short_path,
        )
        stamps.append(stamp)
    return [OutputGroupInfo(clang_tidy = depset(stamps))]

clang_tidy = aspect(
    implementation = _clang_tidy,
    attrs = {"_settings": attr.label(default = "//:.clang-tidy", allow_single_file = True)},
)
