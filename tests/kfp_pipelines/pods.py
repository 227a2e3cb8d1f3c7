"""The settings of kfp-kubernetes, workspaces and TaskConfig."""

import os
from typing import Optional

from kfp import dsl, kubernetes

from tests.kfp_pipelines.common import IMAGE, echo, read, shell, show, uri_of, write

STORAGE_CLASS = f"kfp-test-{os.urandom(4).hex()}"
LINUX = {"key": "kubernetes.io/os", "operator": "In", "values": ["linux"]}


@dsl.pipeline
def mounted(secret: str = "login", nothing: Optional[str] = None) -> str:
    script = """
        echo $USER_NAME $COLOUR ${ABSENT-unset} $TEAM $(cat /secret/user /config/colour /work/note)
        echo $(id -u):$(id -g) $(stat -f -c %T /work)"""
    task = shell(script=script)
    config = echo(text="settings").output
    kubernetes.use_secret_as_env(task, secret, {"user": "USER_NAME"})
    kubernetes.use_secret_as_env(task, "no-such", {"k": "ABSENT"}, optional=True)
    kubernetes.use_secret_as_volume(task, "login", "/secret")
    kubernetes.use_secret_as_volume(task, nothing, "/dropped")
    kubernetes.use_config_map_as_env(task, config, {"colour": "COLOUR"})
    kubernetes.use_config_map_as_volume(task, config, "/config")
    kubernetes.add_pod_label(task, "team", "blue")
    kubernetes.use_field_path_as_env(task, "TEAM", "metadata.labels['team']")
    kubernetes.empty_dir_mount(task, "work", "/work", medium="Memory", size_limit="8Mi")
    kubernetes.add_init_container(
        task,
        "first",
        IMAGE,
        command=["sh", "-c"],
        args=["echo $NOTE > /w/note"],
        env={"NOTE": "prepared"},
        volume_mounts={"work": "/w"},
    )
    kubernetes.set_security_context(task, run_as_user=1000, run_as_group=0, run_as_non_root=True)
    return task.output


@dsl.pipeline
def placed(
    selector: dict = {"disk": "ssd"},  # noqa: B006
    tolerations: list = [{"key": "b", "operator": "Exists"}],  # noqa: B006
    affinity: Optional[dict] = None,
    pull: str = "second",
    device: str = "example.com/gpu",
    count: int = 2,
    image: str = IMAGE,
):
    task = show().set_container_image(image).set_cpu_request("100m").set_memory_limit("64Mi")
    task.set_accelerator_type(device).set_accelerator_limit(count)
    kubernetes.add_node_selector_json(task, selector)
    kubernetes.add_toleration(task, "a", "Equal", "1", "NoExecute", 0)
    kubernetes.add_toleration_json(task, tolerations)
    kubernetes.add_node_affinity(task, match_expressions=[LINUX], weight=5)
    kubernetes.add_node_affinity_json(task, affinity)
    kubernetes.set_image_pull_secrets(task, ["first", pull])
    kubernetes.set_image_pull_policy(task, "Never")
    kubernetes.add_pod_annotation(task, "note", "true")
    kubernetes.add_ephemeral_volume(
        task, "scratch", "/scratch", ["ReadWriteOnce"], "1Mi", "fast", labels={"a": "b"}
    )
    kubernetes.add_resource_claim(task, "gpus")
    # The IR has these two, and the SDK no function for them.
    task.platform_config["kubernetes"] |= {
        "enabledSharedMemory": {"volumeName": "shm", "size": "16Mi"},
        "podAffinity": [{"topologyKey": "zone", "matchPodLabels": {"a": "b"}, "anti": True}],
    }


@dsl.pipeline
def selected(selector: dict = {"disk": "ssd"}):  # noqa: B006
    kubernetes.add_node_selector_json(show(), selector)


@dsl.pipeline
def secrets(name: str = "login"):
    script = 'printf %s "$WORD"'
    made = echo(text=name).output
    with dsl.If(name != ""):
        for source in (name, made):
            kubernetes.use_secret_as_env(shell(script=script), source, {"user": "WORD"})
    with dsl.ParallelFor([{"secret": "login"}]) as row:
        kubernetes.use_secret_as_env(shell(script=script), row.secret, {"user": "WORD"})
    with dsl.ParallelFor(["login"]) as item:
        kubernetes.use_secret_as_env(shell(script=script), item, {"user": "WORD"})


@dsl.pipeline
def slow():
    kubernetes.set_timeout(shell(script="sleep 600"), 1)


@dsl.pipeline
def claims() -> str:
    claim = kubernetes.CreatePVC(
        pvc_name_suffix="-data",
        access_modes=["ReadWriteOnce"],
        size="1Mi",
        storage_class_name=STORAGE_CLASS,
        annotations={"a": "b"},
    ).outputs["name"]
    with dsl.ParallelFor(["kept"]) as word:
        writer = shell(script=f"printf {word} > /data/word")
        kubernetes.mount_pvc(writer, claim, "/data", sub_path="part")
    reader = kubernetes.mount_pvc(shell(script="cat /all/part/word").after(writer), claim, "/all")
    kubernetes.DeletePVC(pvc_name=claim).after(reader)
    return reader.output


@dsl.pipeline
def deletes_nothing():
    kubernetes.DeletePVC(pvc_name="no-such")


@dsl.pipeline
def reads_back(folder: str) -> str:
    return shell(script=f"cat {folder}/note").output


PATCH = {"storageClassName": f"{STORAGE_CLASS}-w", "accessModes": ["ReadWriteOnce"]}
WORKSPACE = dsl.WorkspaceConfig("1Mi", dsl.KubernetesWorkspaceConfig(PATCH))


@dsl.pipeline(pipeline_config=dsl.PipelineConfig(workspace=WORKSPACE))
def workspace() -> str:
    uri = uri_of(data=write(text="imported").output).output
    show(text=read(data=dsl.importer(uri, dsl.Dataset, download_to_workspace=True).output).output)
    writer = shell(script=f"printf shared >> {dsl.WORKSPACE_PATH_PLACEHOLDER}/note")
    return reads_back(folder=dsl.WORKSPACE_PATH_PLACEHOLDER).after(writer).output


@dsl.pipeline(pipeline_config=dsl.PipelineConfig(workspace=WORKSPACE))
def fixed_workspace() -> str:
    writer = shell(script="printf shared >> /kfp-workspace/note")
    return reads_back(folder=dsl.WORKSPACE_PATH_PLACEHOLDER).after(writer).output


@dsl.pipeline(pipeline_config=dsl.PipelineConfig(workspace=WORKSPACE))
def lists_imports():
    imported = dsl.importer("s3://bucket/data", dsl.Dataset, download_to_workspace=True)
    shell(script=f"ls {dsl.WORKSPACE_PATH_PLACEHOLDER}/.artifacts/s3").after(imported)


@dsl.pipeline
def optional_settings():
    kubernetes.use_config_map_as_env(show(), "settings", {"colour": "COLOUR"}, optional=True)


@dsl.pipeline(
    pipeline_config=dsl.PipelineConfig(active_deadline_seconds=1, ttl_seconds_after_finished=60)
)
def overdue():
    shell(script="sleep 600")


@dsl.component(
    base_image=IMAGE,
    task_config_passthroughs=[
        dsl.TaskConfigField.RESOURCES,
        dsl.TaskConfigField.KUBERNETES_NODE_SELECTOR,
        dsl.TaskConfigField.KUBERNETES_TOLERATIONS,
        dsl.TaskConfigField.KUBERNETES_VOLUMES,
        dsl.TaskConfigPassthrough(dsl.TaskConfigField.ENV, apply_to_task=True),
    ],
)
def launcher(config: dsl.TaskConfig) -> dict:
    import os

    return {**vars(config), "own": os.environ["MODE"]}


@dsl.pipeline
def passed_through(claim: str = "data") -> dict:
    task = launcher().set_cpu_request("900").set_env_variable("MODE", "fast")
    task.set_accelerator_type("example.com/gpu").set_accelerator_limit(8)
    kubernetes.add_node_selector(task, "disk", "ssd")
    kubernetes.add_toleration(task, "a", "Exists")
    kubernetes.mount_pvc(task, claim, "/data")
    return task.output
