"""A user's program of release 0.2, which calls every public RPC: client_program.py ADDRESS.

It needs an admin's token in LOCKSTEP_TOKEN, a worker named "one" with two slots, and tokens.npy.
Do not adapt it to a later release: that it still runs is what is tested.
"""

import sys
from pathlib import Path

import grpc
import lockstep
from lockstep.v1 import admin_service_pb2 as admin
from lockstep.v1 import file_service_pb2 as files
from lockstep.v1 import job_pb2
from lockstep.v1 import job_service_pb2 as api

LLAMA = {
    "vocab_size": 101,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
JOB = {
    "seed": 3,
    "device": "cpu",
    "model": {"llama": LLAMA},
    "data": {"tokens": "tokens.npy", "sequence_length": 9},
    "steps": 2,
    "batch_size": 4,
    "optimizer": {"adamw": {"lr": 0.01}},
    "step_timeout": "1m30s",
    "profile": {"steps": [2, 2]},
    "labels": {"from": "program"},
}


def train(client):
    compare = {"candidates": [{"name": "zero-2", "mesh": {"shard": 2}, "sharding": "gradients"}]}
    job = client.submit(JOB | {"compare": compare}, folder=".", team="a")
    assert list(client.watch(job.id))[-1].state == job_pb2.SUCCEEDED
    assert client.get(job.id).verdict == job_pb2.IDENTICAL
    client.resume(job.id, mesh={"replicate": 2}, steps=3, run="zero-2", allow_other_numerics=False)
    job = client.wait(job.id)
    assert (job.verdict, job.runs[1].mesh.replicate) == (job_pb2.IDENTICAL, 2)
    return job


def read(client, job):
    assert [row.step for row in client.metrics(job.id, run="zero-2")] == [1, 2, 3]
    assert {line.rank for line in client.logs(job.id)} == {0, 1}
    assert client.events(job.id)[0].kind == job_pb2.Event.JOB_QUEUED
    assert client.checkpoints(job.id, run="zero-2")[-1].step == 3
    assert client.jobs(states=["succeeded"], team="a", labels={"from": "program"}) == [job]

    stub, run = client.jobs_stub, {"id": job.id, "run": "zero-2"}
    plan = stub.PlanJob(api.PlanJobRequest(spec=job.spec, inputs=job.inputs, estimate=True))
    # The embedding and the head, seven matrices, and three norms.
    assert plan.runs[0].parameters == 2 * 101 * 8 + 7 * 8 * 8 + 3 * 8
    assert "lm_head.weight" in [
        t.name for t in stub.GetCheckpoint(api.GetCheckpointRequest(**run)).tensors
    ]
    assert stub.GetMemory(api.GetMemoryRequest(**run)).summary.peak_allocated_bytes > 0
    assert "step 2" in stub.GetTimeline(api.GetTimelineRequest(**run)).names
    rows = stub.GetDistances(api.GetDistancesRequest(**run)).rows
    assert {distance for row in rows for distance in row.distances} == {0}
    parts = client.files_stub.DownloadFile(files.DownloadFileRequest(digest=job.inputs[0].digest))
    assert b"".join(part.chunk for part in parts) == Path("tokens.npy").read_bytes()


def administer(client):
    stub = client.admin_stub
    assert stub.GetCluster(admin.GetClusterRequest()).caller.role == admin.Token.ADMIN
    token = admin.Token(name="viv", role=admin.Token.VIEWER)
    with lockstep.Client(
        sys.argv[1], token=stub.CreateToken(admin.CreateTokenRequest(token=token)).secret
    ) as viewer:
        assert [(worker.name, worker.slots) for worker in viewer.workers()] == [("one", 2)]
    assert "viv" in [token.name for token in stub.ListTokens(admin.ListTokensRequest()).tokens]
    stub.RevokeToken(admin.RevokeTokenRequest(name="viv"))
    stub.SetTeam(admin.SetTeamRequest(team=admin.Team(name="a", quota=5)))
    assert [team.quota for team in stub.ListTeams(admin.ListTeamsRequest()).teams] == [5]
    assert "jobs.sqlite" in {part.path for part in stub.Backup(admin.BackupRequest())}
    assert not stub.CollectGarbage(admin.CollectGarbageRequest(dry_run=True)).jobs

    stub = client.jobs_stub
    assert stub.CordonWorker(api.CordonWorkerRequest(name="one")).cordoned
    assert not stub.UncordonWorker(api.UncordonWorkerRequest(name="one")).cordoned
    assert stub.DrainWorker(api.DrainWorkerRequest(name="one")).draining
    stub.RemoveWorker(api.RemoveWorkerRequest(name="one"))


def give_up(client):
    job = client.cancel(client.submit(JOB).id)
    assert job.state == job_pb2.CANCELLED
    client.delete(job.id)
    try:
        client.get(job.id)
    except grpc.RpcError as error:
        return error.code()


with lockstep.Client(sys.argv[1]) as connected:
    read(connected, train(connected))
    administer(connected)
    assert give_up(connected) == grpc.StatusCode.NOT_FOUND
