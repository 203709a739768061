"""The manifests, against Kubernetes' schemas and as local processes."""

import os
import re
import shutil
import signal
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from tests.clusters import summary
from tests.support import REPOSITORY, put

MANIFESTS = REPOSITORY / "deploy/kubernetes"
# Cluster DNS is the one thing that is stood in for.
_DNS = (
    "import socket\nreal = socket.gethostbyname\nsocket.gethostbyname = lambda name: real({}.get(name, name))"
)


def resources(name):
    return {one["kind"]: one for one in yaml.safe_load_all((MANIFESTS / f"{name}.yaml").read_text())}


def start_pod(machine, job, index=None, *more):
    """The working folder stands for the volume."""
    (container,) = job["spec"]["template"]["spec"]["containers"]
    assert container["workingDir"] in [
        one["mountPath"] for one in container["volumeMounts"] if one["name"] == "work"
    ]
    environment = {one["name"]: one["value"] for one in container["env"]}
    environment |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PYTHONPATH": "dns"}
    environment |= {} if index is None else {"JOB_COMPLETION_INDEX": str(index)}
    return machine.start(*container["command"], *container["args"], *more, env=environment)


@pytest.mark.parametrize("name", [path.stem for path in sorted(MANIFESTS.iterdir())])
def test_each_manifest_is_valid_and_unprivileged(name):
    found = resources(name)
    for resource in found.values():
        kubernetes_validate.validate(resource, "1.31", strict=True)
    pod = found["Job"]["spec"]["template"]["spec"]
    assert (
        pod["volumes"][0]["persistentVolumeClaim"]["claimName"]
        == found["PersistentVolumeClaim"]["metadata"]["name"]
    )
    dockerfile = REPOSITORY / f"deploy/{pod['containers'][0]['image'].partition(':')[2]}.Dockerfile"
    assert (
        re.findall(r"^USER (\d+)", dockerfile.read_text(), re.M)
        == [str(pod["securityContext"]["runAsUser"])]
        != ["0"]
    )
    pod["terminationGracePeriod"] = pod.pop("terminationGracePeriodSeconds")
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(found["Job"], "1.31", strict=True)


@pytest.mark.parametrize("name", ["mnist-gpu", "mnist-cluster"])
def test_a_pod_that_may_get_gpus_has_shared_memory_for_nccl(name):
    pod = resources(name)["Job"]["spec"]["template"]["spec"]
    (mount,) = (one for one in pod["containers"][0]["volumeMounts"] if one["mountPath"] == "/dev/shm")
    assert {"name": mount["name"], "emptyDir": {"medium": "Memory", "sizeLimit": "1Gi"}} in pod["volumes"]


def test_only_the_jobs_pods_may_reach_its_pods():
    found = resources("mnist-cluster")
    own = {"matchLabels": found["Job"]["spec"]["template"]["metadata"]["labels"]}
    assert found["NetworkPolicy"]["spec"] == {
        "podSelector": own,
        "policyTypes": ["Ingress"],
        "ingress": [{"from": [{"podSelector": own}]}],
    }
    assert (found["Service"]["spec"]["clusterIP"], found["Service"]["spec"]["selector"]) == (
        "None",
        own["matchLabels"],
    )


@pytest.mark.thorough
def test_the_manifests_commands_train_stop_and_continue(machine, reference_data):
    shutil.copytree(reference_data / "mnist", "cache/datasets/mnist", copy_function=shutil.copyfile)
    Path("cache/datasets/mnist").chmod(0o755)
    start_pod(machine, resources("mnist-cpu")["Job"]).finish()
    assert summary("runs/mnist-cpu")["val_top1"] > 0.96

    found = resources("mnist-cluster")
    job, service = found["Job"], found["Service"]["metadata"]["name"]
    assert job["spec"]["template"]["spec"]["subdomain"] == service
    assert (job["spec"]["completionMode"], job["spec"]["parallelism"]) == (
        "Indexed",
        job["spec"]["completions"],
    )
    indexes = range(job["spec"]["completions"])
    names = {f"{job['metadata']['name']}-{index}.{service}": "127.0.0.1" for index in indexes}
    put("dns/sitecustomize.py", _DNS.format(names).encode())
    pods = [start_pod(machine, job, index) for index in indexes]
    pods[0].wait_for("batch 200/")
    pods[1].terminate()  # As when its node is drained
    for pod in pods:
        pod.finish(-signal.SIGTERM)
    stopped_at = summary("runs/mnist-cluster")["steps"]
    outputs = [pod.finish() for pod in [start_pod(machine, job, index) for index in indexes]]
    assert f"resumed after step {stopped_at}" in outputs[0]
    assert summary("runs/mnist-cluster")["finished"]
    assert summary("runs/mnist-cluster")["val_top1"] > 0.95
    assert not machine.orphans()


def test_without_a_gpu_the_gpu_manifest_lacks_only_that(machine):
    job = resources("mnist-gpu")["Job"]
    assert job["spec"]["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == 1
    if shutil.which("nvidia-smi"):
        pytest.skip("needs a machine without a GPU")
    output = start_pod(machine, job).finish(1)
    assert output.startswith("Error: GPU 0 is asked for, but there is no NVIDIA driver")
