"""Two processes that hold a model between them and run jobs, with NDIF's own code for its tensor-parallel actor.

    python ranks.py MODEL_KEY FOLDER

It runs in the server's environment, on the CPU, and takes jobs from the socket FOLDER/jobs until that is closed.
"""

import io
import os
import sys
import traceback
from datetime import timedelta
from multiprocessing.connection import Client

import torch
from ndif.services.ray.deployments.modeling.nns import execute_traced_block, prepare_traced_block
from ndif.services.ray.sandbox import host
from ndif.services.ray.sandbox.driver import SandboxDriver
from ndif.services.ray.tp.common import load_sharded_model
from nnsight.schema.request import RequestModel


def trusted(model, payload):
    tracer, _ = prepare_traced_block(model, payload, True, RequestModel.deserialize)
    saved = io.BytesIO()
    torch.save(execute_traced_block(tracer, torch.float32), saved)
    return saved.getvalue()


def sandboxed(model, payload, key):
    """One runner holds the job, and both ranks serve it."""
    is_first = torch.distributed.get_rank() == 0
    runner = host.spawn(model_key=key, peers=2, timeout=180) if is_first else None
    try:
        connection = runner.connection() if is_first else None
        path = [runner and runner.path]
        torch.distributed.broadcast_object_list(path)
        if is_first:
            connection.send((payload, True, str(torch.float32), 0, {}))
        return SandboxDriver(model, torch.float32).pump(connection or host.FollowerConnection.open(path[0]))[0]
    finally:
        torch.distributed.barrier()
        if runner:
            runner.stop()


def serve(rank, key, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo")
    torch.distributed.init_process_group("gloo", f"file://{folder}/ranks", timedelta(minutes=4), 2, rank)
    model = load_sharded_model(key, "float32", tp_size=2)
    assert hasattr(model._module.get_input_embeddings().weight, "placements")
    client = Client(f"{folder}/jobs") if rank == 0 else None
    while True:
        job = list(client.recv()) if client else [None, None]
        torch.distributed.broadcast_object_list(job)
        payload, is_trusted = job
        if payload is None:
            return
        try:
            reply = trusted(model, payload) if is_trusted else sandboxed(model, payload, key)
        except Exception:
            reply = traceback.format_exc()
        if client:
            client.send(reply)


if __name__ == "__main__":
    torch.multiprocessing.start_processes(serve, sys.argv[1:], nprocs=2, start_method="fork")
