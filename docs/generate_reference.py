"""Print docs/reference.md, from the docstrings of the Python interface."""

import inspect
import re

from neurosvm import api

_SECTION = re.compile(r"^(\w+)\n-{3,}\n", re.MULTILINE)
_ENTRY = re.compile(r"^(\S.*)\n?((?:    .*\n?)*)", re.MULTILINE)
_ORDER = ("SecondLevelGLM", "ContrastResult", "ImageDecoder", "NormativeModel", "load_results", "Results")


def format_signature(name, function):
    signature = inspect.signature(function)
    parameters = [item.replace(annotation=item.empty) for item in signature.parameters.values() if item.name != "self"]
    return f"`{name}{inspect.Signature(parameters)}`"


def format_docstring(item):
    summary, *sections = _SECTION.split(inspect.getdoc(item))
    blocks = [summary.strip()]
    for title, text in zip(sections[::2], sections[1::2], strict=True):
        lines = []
        for heading, description in _ENTRY.findall(text):
            names, _, kind = heading.partition(" : ")
            entry = names if title == "Returns" else f"`{names}`" + (f" ({kind})" if kind else "")
            lines.append(": ".join(filter(None, [f"- {entry}", " ".join(description.split())])))
        blocks += [f"**{title}**", "\n".join(lines)]
    return blocks


def format_reference():
    blocks = [
        "# Python reference",
        "Generated from the docstrings by `generate_reference.py`. [Python](python.md) has examples.",
    ]
    for name in sorted(api.__all__, key=_ORDER.index):
        item = getattr(api, name)
        is_called = hasattr(item, "fit") or inspect.isfunction(item)
        blocks += [
            f"## {name}",
            *([format_signature(f"neurosvm.{name}", item)] if is_called else []),
            *format_docstring(item),
        ]
        for method_name, method in vars(item).items():
            if inspect.isfunction(method) and not method_name.startswith(("_", "set_")):
                blocks += [
                    f"### {name}.{method_name}",
                    format_signature(method_name, method),
                    *format_docstring(method),
                ]
    return "\n\n".join(blocks)


if __name__ == "__main__":
    print(format_reference())
