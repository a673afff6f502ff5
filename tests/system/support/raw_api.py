"""Calls a coordinator as a program of its own would, with messages learnt through reflection."""

import subprocess

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory


class RawApi:
    """Requests and responses are dicts, with the field names of the proto files."""

    def __init__(self, cli):
        path = cli.folder / "api.protoset"
        describe = ["grpcurl", "-plaintext", "-protoset-out", path, cli.address, "describe"]
        subprocess.run(describe, check=True, stdout=subprocess.DEVNULL, timeout=60)
        self.pool = descriptor_pool.DescriptorPool()
        for file in descriptor_pb2.FileDescriptorSet.FromString(path.read_bytes()).file:
            self.pool.Add(file)
        self.channel = grpc.insecure_channel(cli.address, [("grpc.enable_http_proxy", 0)])

    def method(self, name):
        """Returns gRPC's callable for a method such as `JobService.GetJob`."""
        method = self.pool.FindMethodByName(f"lockstep.v1.{name}")
        request, response = map(
            message_factory.GetMessageClass, (method.input_type, method.output_type)
        )
        kind = self.channel.unary_stream if method.server_streaming else self.channel.unary_unary
        return kind(
            f"/{method.containing_service.full_name}/{method.name}",
            lambda fields: json_format.ParseDict(fields, request()).SerializeToString(),
            lambda data: json_format.MessageToDict(
                response.FromString(data), preserving_proto_field_name=True
            ),
        )
