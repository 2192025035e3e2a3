"""Print the Boutiques descriptor of the BIDS App, from the declarations of its options.

usage: python docker/boutiques.py > docker/boutiques.json
"""

import json
from pathlib import Path

from neurosvm import __version__
from neurosvm.cli.messages import spell_options
from neurosvm.cli.options import list_options
from neurosvm.cli.parser import ANALYSIS_LEVELS, COMMANDS, DESCRIPTION, POSITIONAL_HELP

BOUTIQUES_TYPES = {bool: "Flag", int: "Number", float: "Number", str: "String", Path: "File"}
OUTPUT_PATHS = ("output_dir", "work_dir")  # declared as String, because a File is an input and must exist


def _describe_input(name, description, value_type, *, flag=None, is_multivalued=False, choices=None):
    entry = {
        "id": name,
        "name": name.replace("_", " "),
        "description": description,
        "type": "String" if name in OUTPUT_PATHS else BOUTIQUES_TYPES[value_type],
        "value-key": f"[{name.upper()}]",
        "optional": flag is not None,
        "command-line-flag": flag,
        "list": is_multivalued,
        "integer": value_type is int,
        "value-choices": choices,
    }
    return {key: value for key, value in entry.items() if value}


def _list_inputs():
    command = COMMANDS["bids"]
    inputs = [_describe_input(name, POSITIONAL_HELP[name], Path) for name in command.paths]
    inputs.append(_describe_input("analysis_level", POSITIONAL_HELP["analysis_level"], str, choices=ANALYSIS_LEVELS))
    for option in list_options(command.sections):
        entry = _describe_input(
            option.name,
            spell_options(option.help),
            option.value_type,
            flag=option.flag,
            is_multivalued=option.is_multivalued,
            choices=option.choices,
        )
        inputs.append(entry)
    return inputs


def _format_descriptor():
    """Format the descriptor as JSON, with one line per input."""
    inputs = _list_inputs()
    header = {
        "name": "neurosvm",
        "description": DESCRIPTION,
        "tool-version": __version__,
        "schema-version": "0.5",
        "command-line": " ".join(["neurosvm", *(entry["value-key"] for entry in inputs)]),
        "container-image": {"type": "docker", "image": "neurosvm", "entrypoint": True},
        "output-files": [{"id": "derivatives", "name": "derivatives and reports", "path-template": "[OUTPUT_DIR]"}],
        "tags": {"application-type": "bids", "domain": "neuroimaging"},
    }
    header_lines = "".join(f"  {json.dumps(key)}: {json.dumps(value)},\n" for key, value in header.items())
    input_lines = ",\n".join(f"    {json.dumps(entry)}" for entry in inputs)
    return f'{{\n{header_lines}  "inputs": [\n{input_lines}\n  ]\n}}'


if __name__ == "__main__":
    print(_format_descriptor())
