"""NDIF's own model actor, sandbox included, with its weights on the CPU. The server imports this file."""

import functools

import ray
import torch
from ndif.services.ray.sandbox import host
from ndif.services.ray.sandbox.model import SandboxModelDeployment
from nnsight.modeling.huggingface import HuggingFaceModel


@ray.remote(num_cpus=0, max_restarts=-1)
class CpuActor(SandboxModelDeployment):
    def load_from_disk(self):
        self.gpu_mem_bytes_by_id = {}
        torch.cuda.synchronize = lambda *args, **kwargs: None
        runner_env = host.runner_env
        host.runner_env = lambda: {**runner_env(), "HF_HUB_OFFLINE": "1"}
        host.spawn = functools.partial(host.spawn, timeout=180)  # a sandbox starts slowly on a busy machine
        model = HuggingFaceModel.from_model_key(self.model_key, dispatch=True, dtype=self.dtype_name, device="cpu")
        model._module.requires_grad_(False)
        return model
