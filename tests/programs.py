"""Reads compiled programs."""

import re

import jax


def _in_loops(text):
    """The lines of every computation that a loop runs."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", text, re.M | re.S))
    inside = list(set(re.findall(r"(?:body|condition)=%([\w.-]+)", text)))
    assert inside
    for name in inside:
        inside += {x for x in re.findall(r"%([\w.-]+)", bodies[name]) if x in bodies} - set(inside)
    return "\n".join(bodies[name] for name in inside)


def whole_table_copies(text, leading):
    """The `copy` instructions of arrays with these leading axes, in what a loop runs."""
    copy = rf"^.* = \w+\[(?:{leading})[],]\S* copy\(.*$"
    return [line[:200] for line in re.findall(copy, _in_loops(text), re.M)]


def whole_table_operations(text, shape):
    """The operations that compute arrays of this shape, in what a loop runs."""
    found = re.findall(rf" = \w+\[{shape}\]\S* ([\w-]+)\(", _in_loops(text))
    assert found
    return [x for x in found if x not in ("parameter", "get-tuple-element", "fusion", "bitcast")]


def dispatches(function, arguments, folder):
    """How many operations the CPU's runtime starts in one call of a jitted function."""
    jax.block_until_ready(function(*arguments))
    with jax.profiler.trace(folder):
        jax.block_until_ready(function(*arguments))
    profile = jax.profiler.ProfileData.from_file(str(next(folder.rglob("*.xplane.pb"))))
    events = (event for plane in profile.planes for line in plane.lines for event in line.events)
    return sum("fusion" in event.name and not event.name.startswith("end") for event in events)
