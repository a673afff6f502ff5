"""Compiles a file of the lockstep.v1 package with the environment's protoc."""

load("@env//:paths.bzl", "PREFIX")
load("@rules_cc//cc:defs.bzl", "cc_library")

def _source(name):
    return "lockstep/v1/{}.proto".format(name)

def proto_cc_library(name, imports = [], service = False):
    """Defines `name` for the messages and, if there is a service, `name_grpc` for its stubs.

    Args:
      name: The file's name, without folder or extension.
      imports: The names of all files that it imports, directly or not.
      service: Whether the file declares a service.
    """
    stem = "lockstep/v1/" + name
    outputs = [stem + ".pb.h", stem + ".pb.cc"]
    command = "{0}/bin/protoc -Iproto -I{0}/include --cpp_out=$(RULEDIR)".format(PREFIX)
    if service:
        outputs += [stem + ".grpc.pb.h", stem + ".grpc.pb.cc"]
        command += " --grpc_out=$(RULEDIR) --plugin=protoc-gen-grpc={}/bin/grpc_cpp_plugin".format(PREFIX)
    native.genrule(
        name = name + "_generate",
        srcs = [_source(file) for file in [name] + imports],
        outs = outputs,
        cmd = "{} $(location {})".format(command, _source(name)),
    )

    # Generated code is off every hot path, and compiles in half the time at -O1.
    common = {"copts": ["-O1"], "includes": ["."], "tags": ["generated"]}
    cc_library(
        name = name,
        hdrs = outputs[:1],
        srcs = outputs[1:2],
        deps = [":" + file for file in imports] + ["@env//:protobuf"],
        **common
    )
    if service:
        cc_library(
            name = name + "_grpc",
            hdrs = outputs[2:3],
            srcs = outputs[3:],
            deps = [":" + name, "@env//:grpc"],
            **common
        )
