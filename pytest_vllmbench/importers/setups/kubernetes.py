"""A container of a Kubernetes Pod, or of what makes Pods."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

from ...errors import InputError
from ...presets.flags import as_text, flatten
from .. import marks
from .compose import choose
from .container import Container, take_container
from .draft import Draft

_WITH_TEMPLATE = ("Deployment", "StatefulSet", "DaemonSet", "ReplicaSet", "Job")
_ACCESS = {"amd.com/gpu": "/dev/kfd", "gpu.intel.com/xe": "/dev/dri", "gpu.intel.com/i915": "/dev/dri"}
Document = dict[str, Any]


def _filled(text: Any, env: dict[str, str]) -> str:
    """Kubernetes leaves a $(NAME) that it does not know as it is."""
    return re.sub(
        r"\$\$|\$\((\w+)\)", lambda found: env.get(found[1], found[0]) if found[1] else "$", as_text(text)
    )


def _environment(draft: Draft, spec: Document, maps: dict[str, Document]) -> dict[str, str]:
    env: dict[str, str] = {}
    for source in spec.get("envFrom") or []:
        name = (source.get("configMapRef") or source["secretRef"])["name"]
        if "configMapRef" in source and name in maps:
            env |= {source.get("prefix", "") + key: as_text(value) for key, value in maps[name].items()}
        else:
            draft.cannot_know(f"envFrom {name} is not in this file, so its variables are not listed")
    for entry in spec.get("env") or []:
        name, source = entry["name"], entry.get("valueFrom") or {}
        if "secretKeyRef" in source:
            env[name] = marks.reference(name, optional=bool(source["secretKeyRef"].get("optional")))
        elif (key := source.get("configMapKeyRef")) and key["key"] in maps.get(key["name"], {}):
            env[name] = as_text(maps[key["name"]][key["key"]])
        else:
            env[name] = marks.unknown("the cluster") if source else _filled(entry.get("value") or "", env)
    return env


def _take_volumes(
    draft: Draft, container: Container, pod: Document, spec: Document, maps: dict[str, Document]
) -> list[str]:
    """Gives the targets of those that only the cluster has."""
    volumes, remote = {volume["name"]: volume for volume in pod.get("volumes") or []}, []
    for mount in spec.get("volumeMounts") or []:
        volume, target, part = volumes.get(mount["name"], {}), mount["mountPath"], mount.get("subPath", "")
        if "hostPath" in volume:
            source = PurePosixPath(volume["hostPath"]["path"], part)
            container.volumes.append(f"{source}:{target}{':ro' * bool(mount.get('readOnly'))}")
            continue
        settings = volume.get("configMap") or {}
        for name, content in (
            maps.get(settings.get("name", ""), {}).items() if "items" not in settings else ()
        ):
            if part in ("", name):
                draft.files[target if part else f"{target.rstrip('/')}/{name}"] = as_text(content)
        if "emptyDir" not in volume or pod.get("initContainers"):
            remote.append(target.rstrip("/"))
    return remote


def take_manifest(draft: Draft, documents: Sequence[Document], wanted: str | None) -> None:
    documents = [
        item for found in documents for item in (found["items"] if found.get("kind") == "List" else [found])
    ]
    maps = {
        found["metadata"]["name"]: found.get("data") or {}
        for found in documents
        if found.get("kind") == "ConfigMap"
    }
    containers = {}
    for found in (found for found in documents if found.get("kind") in ("Pod", *_WITH_TEMPLATE)):
        pod = found["spec"] if found["kind"] == "Pod" else found["spec"]["template"]["spec"]
        for spec in pod["containers"]:
            own = (found.get("metadata") or {}).get("name", "")
            containers[own if len(pod["containers"]) == 1 else f"{own}/{spec['name']}"] = pod, spec
    if not containers:
        kinds = ", ".join(dict.fromkeys(str(found.get("kind")) for found in documents))
        raise InputError(
            f"is Kubernetes YAML ({kinds}) with no Pod or Deployment; import the Pod that it makes"
        )
    likely = [
        n
        for n, (_, spec) in containers.items()
        if re.search("vllm|--model", f"{spec['image']} {spec.get('command')} {spec.get('args')}")
    ]
    pod, spec = containers[choose(list(containers), likely, wanted, "container")]
    env, resources = _environment(draft, spec, maps), spec.get("resources") or {}
    limits = (resources.get("requests") or {}) | (resources.get("limits") or {})
    container = Container(
        spec["image"],
        [_filled(word, env) for word in spec.get("command") or []] or None,
        [_filled(word, env) for word in spec.get("args") or []],
        env,
        devices=[device for name, device in _ACCESS.items() if name in limits],
        ports=[str(port["containerPort"]) for port in spec.get("ports") or []],
        gpu_count=next((int(limits[name]) for name in ("nvidia.com/gpu", *_ACCESS) if name in limits), None),
        options={"pull": "always" if spec.get("imagePullPolicy") == "Always" else None},
    )
    remote = _take_volumes(draft, container, pod, spec, maps)
    take_container(draft, container)
    for other in pod.get("initContainers") or []:
        draft.note(
            f"the init container {other['name']} will not run; add to `before` what the server needs of it"
        )
    for key, value in flatten({name: draft.data.get(name) for name in ("model", "server")}).items():
        for target in (
            target for target in remote if f"{value}/".startswith(f"{target}/") and "download" not in key
        ):
            draft.cannot_know(f"{key} is in {target}, a volume of the cluster; add it to launch.volumes")
