"""Copies programs into one folder, where each finds the others beside itself."""

def _dist(ctx):
    copies = []
    for program in ctx.files.programs:
        copy = ctx.actions.declare_file("{}/bin/{}".format(ctx.label.name, program.basename))
        ctx.actions.run(executable = "cp", arguments = [program.path, copy.path], inputs = [program], outputs = [copy], use_default_shell_env = True)
        copies.append(copy)
    return [DefaultInfo(files = depset(copies), runfiles = ctx.runfiles(copies))]

dist = rule(implementation = _dist, attrs = {"programs": attr.label_list()})
