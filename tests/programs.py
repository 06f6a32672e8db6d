"""Reads compiled programs."""

import re


def whole_table_copies(text, leading):
    """The `copy` instructions of arrays with these leading axes, in what a loop runs."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", text, re.M | re.S))
    inside = list(set(re.findall(r"(?:body|condition)=%([\w.-]+)", text)))
    assert inside
    for name in inside:
        inside += {x for x in re.findall(r"%([\w.-]+)", bodies[name]) if x in bodies} - set(inside)
    copy = rf"^.* = \w+\[(?:{leading})[],]\S* copy\(.*$"
    return [line[:200] for name in inside for line in re.findall(copy, bodies[name], re.M)]
