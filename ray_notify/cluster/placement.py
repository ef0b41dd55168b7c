"""Assigns actors to nodes."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ray_notify.ray_internals import HEAD_RESOURCE

type Node = Mapping[str, Any]  # an item of `ray.nodes()`


def list_live_nodes() -> list[Node]:
    """Return the live nodes in a stable order, with the head last."""
    nodes = [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    return sorted(nodes, key=lambda node: (HEAD_RESOURCE in node["Resources"], node["NodeID"]))


def assign_nodes(actor_names: Iterable[str], nodes: Sequence[Node]) -> dict[str, Node]:
    """Assign actors round-robin to the nodes that offer a CPU, or to all nodes if none does."""
    cpu_nodes = [node for node in nodes if node["Resources"].get("CPU")]
    return dict(zip(actor_names, cycle(cpu_nodes or nodes)))


def build_placement_options(node: Node) -> dict[str, Any]:
    """Return the Ray options that run a task or an actor on `node`, or on any other node if that one is lost."""
    # Whatever its strategy, Ray places an actor at random unless it requests some resource.
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node["NodeID"], soft=True), "memory": 2**20}
