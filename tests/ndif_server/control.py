"""A real NDIF server (Ray, Redis, MinIO) on loopback, with no GPU.

    python tests/ndif_server/control.py up | down | restart-api

`make ndif-up` installs it in `.ndif`, or in NDIF_PREFIX.
`down` stops only the processes that `up` started, and their descendants.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

HERE = Path(__file__).resolve().parent
PREFIX = Path(os.environ.get("NDIF_PREFIX") or HERE.parents[1] / ".ndif").resolve()
BIN = PREFIX / "env" / "bin"
API, REDIS, S3, RAY, RAY_CLIENT, DASHBOARD = 18001, 18002, 18003, 18004, 18005, 18006
HOST = f"http://127.0.0.1:{API}"
MODELS = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
SERVICES = ("api", "ray", "minio", "redis")
DEPLOY_WAITS = (0, 5, 15, 45, 90)


def environment():
    from huggingface_hub.constants import HF_HOME

    own = {name: value for name, value in os.environ.items() if not name.startswith(("NDIF_", "RAY_", "AWS_"))}
    return own | {
        "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        "HOME": str(PREFIX / "home"),
        "HF_HOME": HF_HOME,
        "PYTHONPATH": str(HERE),
        "OMP_NUM_THREADS": os.environ.get("NDIF_THREADS", "1"),
        "RAY_worker_niceness": "0",  # at Ray's 15, a model on a busy machine gets too little time to start
        # Nothing may call out: no telemetry, no update check, no cloud metadata.
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "GRPC_ENABLE_FORK_SUPPORT": "0",
        "AWS_EC2_METADATA_DISABLED": "true",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "NDIF_INFLUX_ENABLED": "false",
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_ROOT_USER": "loopback",
        "MINIO_ROOT_PASSWORD": "loopback",
        "NDIF_OBJECT_STORE_ACCESS_KEY": "loopback",
        "NDIF_OBJECT_STORE_SECRET_KEY": "loopback",
        "NDIF_HOST": HOST,
        "NDIF_API_URL": HOST,
        "NDIF_REDIS_URL": f"redis://127.0.0.1:{REDIS}",
        "NDIF_OBJECT_STORE_URL": f"http://127.0.0.1:{S3}",
        "NDIF_RAY_ADDRESS": f"ray://127.0.0.1:{RAY_CLIENT}",
        "NDIF_MODEL_IMPORT_PATH": "cpu_actor.CpuActor",
        "NDIF_DEFAULT_DTYPE": "float32",
        "NDIF_SANDBOX_POOL_SIZE": "1",
        "NDIF_DEFAULT_EXECUTION_TIMEOUT_SECONDS": "600",
        "NDIF_AUTOSCALING_MAX_REPLICAS": "1",
    }


def run(*command, **variables):
    with (PREFIX / "setup.log").open("a") as log:
        options = {"env": environment() | variables, "cwd": PREFIX, "stdout": log, "stderr": log, "timeout": 300}
        try:
            return subprocess.run(command, check=False, **options).returncode == 0
        except subprocess.TimeoutExpired:
            return False


def start(name, *command, **variables):
    with (PREFIX / f"{name}.log").open("a") as log:
        options = {"env": environment() | variables, "cwd": PREFIX, "stdout": log, "stderr": log}
        process = psutil.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True, **options)
    (PREFIX / f"{name}.pid").write_text(json.dumps([process.pid, process.create_time()]))


def process_of(name):
    """The service's process, unless it has ended, in which case its id may be another's by now."""
    with suppress(FileNotFoundError, psutil.NoSuchProcess):
        pid, created = json.loads((PREFIX / f"{name}.pid").read_text())
        process = psutil.Process(pid)
        if abs(process.create_time() - created) < 2 and process.status() != psutil.STATUS_ZOMBIE:
            return process
    return None


def stop(name):
    if process := process_of(name):
        family = [process, *process.children(recursive=True)]
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        psutil.wait_procs(family, timeout=3)
    (PREFIX / f"{name}.pid").unlink(missing_ok=True)


def answers(url):
    try:
        return httpx.get(url, timeout=5).is_success
    except httpx.TransportError:
        return False


def wait_for(condition, what):
    deadline = time.monotonic() + 180
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"{what} did not come up: see the logs in {PREFIX}.")
        time.sleep(0.5)


def is_up():
    return process_of("api") is not None and answers(f"{HOST}/connected")


def start_api():
    config, app = "python:ndif.services.api.gunicorn_conf", "ndif.services.api.app:app"
    start(
        "api", "gunicorn", "--config", config, "--bind", f"127.0.0.1:{API}", app, NNSIGHT_CONFIG=str(HERE / "api.yaml")
    )
    wait_for(is_up, "The API")


def deploy(model, *options):
    """On a busy machine a model can fail to start, and then start at the next try."""
    for seconds in DEPLOY_WAITS:
        time.sleep(seconds)
        if run("ndif", "deploy", model, "--task", "text-generation", "--pinned", *options):
            return
        run("ndif", "evict", model, "--task", "text-generation")  # or the next try would add a second replica
    stop("api")  # or the next `up` would take the server for ready
    sys.exit(f"{model} could not be deployed: see the logs in {PREFIX}.")


def up():
    if is_up():
        return
    down()
    (PREFIX / "home").mkdir(exist_ok=True)
    (PREFIX / "home" / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks for cloud metadata
    subprocess.run(["ray", "get-auth-token", "--generate"], env=environment(), capture_output=True, check=True)
    sockets = tempfile.mkdtemp(prefix="ndif")  # a socket's path must be short
    (PREFIX / "ray").symlink_to(sockets)
    resources = {"head": 10, "cuda_memory_bytes": 16 * 10**9, "cpu_memory_bytes": 16 * 10**9}
    start("redis", "redis-server", "--bind", "127.0.0.1", "--port", str(REDIS), "--save", "")
    start("minio", "minio", "server", str(PREFIX / "s3"), "--address", f"127.0.0.1:{S3}")
    start(
        "ray", "ray", "start", "--head", "--block", "--node-ip-address=127.0.0.1", f"--port={RAY}",
        f"--ray-client-server-port={RAY_CLIENT}", "--dashboard-host=127.0.0.1", f"--dashboard-port={DASHBOARD}",
        "--include-dashboard=true", "--disable-usage-stats", "--num-cpus=4", "--num-gpus=1", f"--temp-dir={sockets}",
        "--min-worker-port=18100", "--max-worker-port=18900",
        "--object-store-memory=300000000", f"--resources={json.dumps(resources)}",
    )  # fmt: skip
    wait_for(lambda: answers(f"http://127.0.0.1:{DASHBOARD}/api/gcs_healthz"), "Ray")
    controller = "ndif.services.ray.deployments.controller.controller"
    wait_for(lambda: run("python", "-m", controller, RAY_ADDRESS=f"127.0.0.1:{RAY}"), "NDIF's controller")
    start_api()
    for model in MODELS:
        deploy(model)
    print(f"NDIF is up: export NDIF_HOST={HOST}")


def down():
    for name in SERVICES:
        stop(name)
    if (PREFIX / "ray").is_symlink():
        shutil.rmtree((PREFIX / "ray").readlink(), ignore_errors=True)
        (PREFIX / "ray").unlink()
    shutil.rmtree(PREFIX / "s3", ignore_errors=True)


def restart_api():
    stop("api")
    start_api()


if __name__ == "__main__":
    {"up": up, "down": down, "restart-api": restart_api}[sys.argv[1]]()
