"""The Kubernetes recipe, against Kubernetes' published schemas and our own commands."""

import os
import re
import shlex
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
import typer
import yaml

from ray_ckpt.cli.main import app
from ray_ckpt.serve.commands import targets

RECIPE = Path(__file__).parent.parent / "examples/kuberay"


def load(name):
    return list(yaml.safe_load_all((RECIPE / f"{name}.yaml").read_text()))


(SERVICE,), (JOB,), (CRON,) = map(load, ("rayservice", "build-job", "gc-cronjob"))
(LLM_SERVICE,) = load("rayservice-llm")
CLUSTER = SERVICE["spec"]["rayClusterConfig"]
GROUPS = [CLUSTER["headGroupSpec"], *CLUSTER["workerGroupSpecs"]]
(WORKER,) = GROUPS[1]["template"]["spec"]["containers"]
(BUILD,) = JOB["spec"]["template"]["spec"]["containers"]
(GC,) = CRON["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"]


def test_the_manifests_fit_the_schemas():
    """KubeRay's pod templates are Kubernetes'. The rest of its schema has a test below."""
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "ray"}}
    pods = [pod | group["template"] for group in GROUPS]
    for manifest in [*load("settings"), JOB, CRON, *pods]:
        kubernetes_validate.validate(manifest, "1.37", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        misspelt = {"spec": {"containers": [WORKER | {"volumeMount": []}]}}
        kubernetes_validate.validate(pod | misspelt, "1.37", strict=True)


def test_the_llm_service_has_the_same_cluster_with_spare_workers_and_a_valid_config(tmp_path):
    text = yaml.safe_dump(LLM_SERVICE["spec"]["rayClusterConfig"]).replace("/llm:1", "/chat:1")
    cluster = yaml.safe_load(text)
    (worker,) = cluster["workerGroupSpecs"][0]["template"]["spec"]["containers"]
    spare = {"name": "RAY_preload_python_modules", "value": "ray_ckpt.serve.spare_worker"}
    assert worker["env"].pop() == spare
    assert cluster == CLUSTER
    (config := tmp_path / "serve.yaml").write_text(LLM_SERVICE["spec"]["serveConfigV2"])
    assert targets.read(str(config))[0].import_path == "ray.serve.llm:build_openai_app"


@pytest.mark.skipif("KUBERAY_CRD" not in os.environ, reason="needs KubeRay's own schema")
def test_the_services_fit_kuberays_schema():
    """KUBERAY_CRD names ray-operator/config/crd/bases/ray.io_rayservices.yaml of KubeRay."""

    def strict(schema):
        """Kubernetes drops an unknown field, where we want an error."""
        if not isinstance(schema, dict):
            return schema
        closed = {"additionalProperties": False} if "properties" in schema else {}
        return {name: strict(value) for name, value in schema.items()} | closed

    versions = yaml.safe_load(Path(os.environ["KUBERAY_CRD"]).read_text())["spec"]["versions"]
    (schema,) = (strict(it["schema"]["openAPIV3Schema"]) for it in versions if it["name"] == "v1")
    validator = jsonschema.Draft4Validator(schema)
    for service in (SERVICE, LLM_SERVICE):
        validator.validate(service)
        assert not validator.is_valid(service | {"spec": service["spec"] | {"serveConfig2": ""}})


def test_the_job_builds_what_the_workers_restore():
    config = RECIPE / Path(BUILD["command"][-1]).name
    assert targets.read(str(config))[0].import_path == "llm:app"
    assert yaml.safe_load(config.read_text()) == yaml.safe_load(SERVICE["spec"]["serveConfigV2"])
    for field in ("image", "envFrom", "resources", "securityContext"):
        assert BUILD[field] == WORKER[field]
    manual = (RECIPE.parents[1] / "docs/containers.md").read_text()
    documented = yaml.safe_load(re.search(r"```yaml\n(.*?)```", manual, re.S)[1])
    assert documented["securityContext"] == WORKER["securityContext"]


def test_the_job_and_the_workers_get_the_sealing_key():
    recipe = (RECIPE / "settings.yaml").read_text()
    secret = re.search(r'generic (\S+) --from-literal=RAY_CKPT_KEY="\$\(ray-ckpt keygen\)"', recipe)
    for container in (BUILD, WORKER):
        assert {"secretRef": {"name": secret[1]}} in container["envFrom"]


def test_both_caches_are_on_the_node_and_made_for_the_user():
    spec = GROUPS[1]["template"]["spec"]
    on_host = {volume["name"]: volume["hostPath"]["path"] for volume in spec["volumes"]}
    mounts = {mount["mountPath"]: on_host[mount["name"]] for mount in WORKER["volumeMounts"]}
    folders = {item["name"]: Path(item["value"]) for item in WORKER["env"]}
    assert mounts[str(folders["RAY_CKPT_RAM_CACHE_DIR"].parent)].startswith("/dev/shm/")
    assert mounts[str(folders["RAY_CKPT_CACHE_DIR"].parent)].startswith("/var/")
    assert {*map(str, folders.values())} <= {*spec["initContainers"][0]["command"]}


def test_the_commands_parse():
    from ray.scripts.scripts import drain_node

    for _, name, *words in (BUILD["command"], GC["command"]):
        typer.main.get_command(app).commands[name].make_context(name, words)
    hook = shlex.split(WORKER["lifecycle"]["preStop"]["exec"]["command"][-1])
    options = drain_node.make_context("drain-node", hook[2 : hook.index("&&")]).params
    grace = GROUPS[1]["template"]["spec"]["terminationGracePeriodSeconds"]
    assert options["deadline_remaining_seconds"] < grace
