"""Checks a sweep's cases against the real commands' options, and turns named options into arguments."""

import difflib
from collections.abc import Mapping, Sequence
from typing import Any

import click

from kbench.cli.root import CONTEXT_SETTINGS, root
from kbench.errors import BadInputError
from kbench.runs.sweep_file import CheckedLine

MEASURING_COMMANDS = ("ops", "embeddings", "model", "pipeline", "llm")
_SWEEPS_OWN = ("json_path", "markdown")


def command_line(words: Sequence[str], options: Mapping[str, Any]) -> CheckedLine:
    """Raises BadInputError for whatever the command's parser would refuse."""
    if not words or words[0] not in MEASURING_COMMANDS:
        raise BadInputError(f"the command must start with one of {', '.join(MEASURING_COMMANDS)}")
    try:
        command: click.Command = root
        context, rest = click.Context(root, info_name="kbench", **CONTEXT_SETTINGS), list(words)
        while isinstance(command, click.Group):
            if not rest:
                raise BadInputError(f"{' '.join(words)} needs one of {', '.join(command.list_commands(context))}")
            _, found, rest = command.resolve_command(context, rest)
            assert found is not None
            command = found
        added = [word for name, value in options.items() for word in _arguments(command, name, value)]
        parsed = command.make_context(command.name, [*rest, *added], context, help_option_names=[])
    except click.ClickException as error:
        raise BadInputError(error.format_message()) from error
    if parsed.get_parameter_source("api_key") == click.core.ParameterSource.COMMANDLINE:
        raise BadInputError("a sweep prints its cases, so give the key in KBENCH_API_KEY, not in --api-key")
    if any(parsed.params.get(name) for name in _SWEEPS_OWN):
        raise BadInputError("--json and --markdown are for the sweep itself, not for its cases")
    is_cpu_only = command.name == "nbit-cpu" or parsed.params.get("use_cpu") or words[0] == "llm"
    return CheckedLine((*words, *added), "cpu" if is_cpu_only else parsed.params.get("device"))


def _arguments(command: click.Command, name: str, value: Any) -> list[str]:
    by_name = {flag.lstrip("-").replace("_", "-"): param for param in command.params for flag in param.opts}
    key = name.lstrip("-").replace("_", "-")
    if key not in by_name:
        close = difflib.get_close_matches(key, by_name, n=1)
        raise BadInputError(
            f"{command.name} has no option {name!r}" + (f"; did you mean {close[0]!r}?" if close else "")
        )
    param = by_name[key]
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
    if not isinstance(param, click.Option):
        return [text]
    if not param.is_flag:
        return [f"{max(param.opts, key=len)}={text}"]
    if not isinstance(value, bool):
        raise BadInputError(f"{name} is a switch, so it takes true or false, not {value!r}")
    return param.opts[:1] if value else param.secondary_opts[:1]
