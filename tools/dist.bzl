"""Gathers programs in `bin`, where each finds the others beside itself, and packs them."""

load("@env//:paths.bzl", "CUDA_PREFIX", "PREFIX")

# Gigabytes that are quicker to copy again than to keep in a cache.
_BULK = {"no-cache": "1", "no-sandbox": "1"}

# Unlike a RUNPATH, an RPATH comes before an LD_LIBRARY_PATH that leads to another LibTorch. LibTorch
# asks for one OpenMP under two names; once it is loaded by this one, it answers to both.
_RELOCATE = """ && patchelf --force-rpath --set-rpath '$ORIGIN/../lib' "$2" &&
    if [[ $(patchelf --print-needed "$2") == *libtorch* ]]; then patchelf --add-needed libgomp.so.1 "$2"; fi"""

def _libraries(ctx):
    # Two steps, so that a change of a program copies nothing unless it needs other libraries.
    names = ctx.actions.declare_file(ctx.label.name + ".libraries")
    ctx.actions.run(
        executable = ctx.file._lister,
        arguments = [names.path, PREFIX, CUDA_PREFIX] + [program.path for program in ctx.files.programs],
        inputs = ctx.files.programs,
        outputs = [names],
        use_default_shell_env = True,
    )
    folder = ctx.actions.declare_directory(ctx.label.name + "/lib")
    ctx.actions.run_shell(
        command = 'xargs cp --dereference --reflink=auto --target-directory="$2" <"$1"',
        arguments = [names.path, folder.path],
        inputs = [names],
        outputs = [folder],
        execution_requirements = _BULK,
        use_default_shell_env = True,
    )
    return folder

def _dist(ctx):
    files = [_libraries(ctx)] if ctx.attr.with_libraries else []

    relocate = _RELOCATE if files else ""
    for program in ctx.files.programs:
        copy = ctx.actions.declare_file("{}/bin/{}".format(ctx.label.name, program.basename))
        ctx.actions.run_shell(
            command = 'install "$1" "$2"' + relocate,
            arguments = [program.path, copy.path],
            inputs = [program],
            outputs = [copy],
            use_default_shell_env = True,
        )
        files.append(copy)
    return [DefaultInfo(files = depset(files), runfiles = ctx.runfiles(files))]

dist = rule(
    implementation = _dist,
    attrs = {
        "programs": attr.label_list(),
        "with_libraries": attr.bool(doc = "Adds `lib`, so that the folder runs on any host."),
        "_lister": attr.label(default = "//tools:list_libraries.sh", allow_single_file = True),
    },
)

def _archive(ctx):
    out = ctx.actions.declare_file(ctx.attr.folder + ".tar.zst")
    dist_folder = ctx.files.dist[0].dirname
    ctx.actions.run_shell(
        command = """tar --create --file="$1" --use-compress-program='zstd -T0' --dereference --sort=name \\
            --owner=0 --group=0 --mtime=@0 --mode=u+w --transform="s,^,$2/," "${@:4}" -C "$3" bin lib""",
        arguments = [out.path, ctx.attr.folder, dist_folder] + [file.path for file in ctx.files.extras],
        inputs = ctx.files.dist + ctx.files.extras,
        outputs = [out],
        execution_requirements = _BULK,
        use_default_shell_env = True,
    )
    return [DefaultInfo(files = depset([out]), runfiles = ctx.runfiles([out]))]

archive = rule(
    implementation = _archive,
    attrs = {
        "dist": attr.label(doc = "One with libraries."),
        "extras": attr.label_list(allow_files = True, doc = "Source files, which keep their paths."),
        "folder": attr.string(doc = "Names the archive and the one folder in it."),
    },
)
