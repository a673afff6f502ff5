"""Compiles the lockstep.v1 package with the environment's protoc."""

load("@env//:paths.bzl", "PREFIX")
load("@rules_cc//cc:defs.bzl", "cc_library")

# Every .pb.cc defines these names for its own use. Macros keep them apart within one unit.
_FILE_LOCAL_NAMES = ["file_default_instances", "schemas", "_static_init2_"]

def _paths(names, extension):
    return ["lockstep/v1/" + name + extension for name in names]

def _includes(names, extension):
    return ['#include "{}"'.format(path) for path in _paths(names, extension)]

def _messages_source(files):
    # The headers come first, so that the macros rename nothing in them.
    lines = _includes(files, ".pb.h")
    for file in files:
        lines += ["#define {0} {0}{1}".format(name, file) for name in _FILE_LOCAL_NAMES]
        lines += _includes([file], ".pb.cc")
        lines += ["#undef " + name for name in _FILE_LOCAL_NAMES]
    return lines

def _unit(name, files, stem, lines, deps):
    native.genrule(
        name = name + "_unit",
        outs = [name + ".cc"],
        cmd = "cat >$@ <<'END'\n{}\nEND".format("\n".join(lines)),
    )
    cc_library(
        name = name,
        srcs = [name + ".cc"],
        hdrs = _paths(files, stem + ".h"),
        textual_hdrs = _paths(files, stem + ".cc"),
        # Generated code compiles in half the time at -O1. The loops that parse and copy messages are
        # in the library of Protocol Buffers, which is fully optimised.
        copts = ["-O1"],
        includes = ["."],
        tags = ["generated"],
        visibility = ["//visibility:private"],
        deps = deps,
    )

def proto_cc_libraries(name, files, services):
    """Defines a library `FILE` for each file's messages, and `FILE_grpc` for each service's stubs.

    A generated source spends most of its compile time on the same headers and templates as all
    the others. So all messages are compiled as one unit, and all services as a second one.

    Args:
      name: The prefix of the private targets.
      files: The names of all .proto files, without folder or extension.
      services: Those of them that declare a service.
    """

    # In another workspace, this repository lies under external/.
    folder = "{}/{}".format(native.package_relative_label(name).workspace_root, native.package_name()).lstrip("/")
    protoc = "{0}/bin/protoc -I{1} -I{0}/include".format(PREFIX, folder)
    plugin = "--plugin=protoc-gen-grpc={}/bin/grpc_cpp_plugin".format(PREFIX)
    native.genrule(
        name = name + "_generate",
        srcs = _paths(files, ".proto"),
        outs = _paths(files, ".pb.h") + _paths(files, ".pb.cc") +
               _paths(services, ".grpc.pb.h") + _paths(services, ".grpc.pb.cc"),
        # No program uses gRPC's completion-queue API, which is a third of the generated stubs.
        cmd = "{0} --cpp_out=$(RULEDIR) $(SRCS) && {0} {1} --grpc_out=allow_cq_api=false:$(RULEDIR) {2}".format(
            protoc,
            plugin,
            " ".join(_paths(services, ".proto")),
        ),
    )
    messages = name + "_messages"
    stubs = name + "_services"
    _unit(messages, files, ".pb", _messages_source(files), ["@env//:protobuf"])
    _unit(stubs, services, ".grpc.pb", _includes(services, ".grpc.pb.cc"), [messages, "@env//:grpc"])
    for file in files:
        cc_library(name = file, hdrs = _paths([file], ".pb.h"), deps = [messages])
    for file in services:
        cc_library(name = file + "_grpc", hdrs = _paths([file], ".grpc.pb.h"), deps = [stubs])
