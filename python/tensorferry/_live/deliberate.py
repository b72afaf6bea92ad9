"""Finds the tensors on the CPU that `ferry.to` would leave there, without running any object's code.

`audit` calls none of them a stray, and `explain` does not offer `ferry.to` as the cure for one.
"""

from functools import cache

from tensorferry._live.authority import Judge, has_owners
from tensorferry._live.conversion import NO_CHANGE, views_a_storage
from tensorferry._live.custom_movers import replacing_mover
from tensorferry._live.leftovers import is_batch, left_on_purpose
from tensorferry._live.libraries import move_samples_only
from tensorferry._live.own_way import OwnWay, own_way
from tensorferry._live.walk import Link, Node, Place, Walk

_REFLECTION = frozenset({"vars", "__dict__", "getattr", "fields", "items", "_fields", "__slots__"})


def find_deliberate(walk: Walk) -> dict[Node, str]:
    """Maps each such tensor to the name of the code that leaves it."""
    found: dict[Node, str] = {}
    # An object that has something on a device has been moved, so what it has on the CPU was left there.
    was_moved = cache(lambda node: any(n.is_tensor and not n.obj.is_cpu for n in node.subtree()))
    movers = {cls: mover for cls in walk.classes if (mover := replacing_mover(cls))}
    for node in (node for node in walk.nodes if type(node.obj) in movers) if movers else ():
        if movers[type(node.obj)] is move_samples_only or node.obj in left_on_purpose or was_moved(node):
            code = f"the registered mover of {type(node.obj).__name__}"
            found |= {inner: code for inner in node.subtree() if inner.is_tensor and inner.obj.is_cpu}
    if not has_owners(walk):
        return found
    done = {id(node.obj): NO_CHANGE for node in (*walk.modules, *walk.others)}
    scopes = Judge(walk, done=done, exempt=set(), left_to_apply=frozenset()).run(NO_CHANGE).scopes
    for node in walk.tensors:
        speaker = scopes[node].speaker if node in scopes else None
        if not node.obj.is_cpu or not (speaker or (node in scopes and scopes[node].is_inside_owner)):
            continue
        if views_a_storage(node.obj) and (seen := left_on_purpose.get(node.obj.untyped_storage())):
            found[node] = seen
        elif speaker is None or (way := own_way(speaker.obj)) is None:
            continue
        elif (entry := _entry(node, speaker)) is not None and _is_left(node, entry, way, was_moved(speaker)):
            found[node] = str(way)
    # The plain attributes of a module stay with its weights.
    left = {node.module: code for node, code in found.items() if node.first.link is Link.PARAMETER}
    return {
        node: left[node.module] for node in walk.tensors if node.module in left and node.obj.is_cpu
    } | found


def _entry(node: Node, owner: Node) -> Place | None:
    """Returns the owner's own reference through which it holds the node."""
    for place in node.places:
        while place.holder is not None and place.holder is not owner:
            place = place.holder.first
        if place.holder is owner:
            return place
    return None


def _is_left(node: Node, entry: Place, way: OwnWay, was_moved: bool) -> bool:
    owner = entry.holder
    assert owner is not None
    if entry.link in (Link.PARAMETER, Link.BUFFER, Link.SUBMODULE):
        # Module.to moves these unless the code singles them out, or never calls it.
        stops_the_move = way.has_apply and "_apply" not in way.named
        return stops_the_move or (was_moved and entry.name in way.named)
    names = way.names_in(owner.obj)
    if entry.name in names or node.module not in (owner, owner.module):
        return False
    if owner.is_module:
        return True
    lists_its_tensors = names.isdisjoint(_REFLECTION) and any(place.name in names for place in owner.children)
    return lists_its_tensors or (was_moved and not is_batch(owner.obj))
