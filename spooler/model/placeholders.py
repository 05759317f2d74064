"""Filling ``{lr}`` and ``{}`` into a task's command.

A value is never put into text that a shell will read. Such text gets a reference to the variable that holds the value.
"""

import os
import re
from collections.abc import Collection, Mapping, Sequence

from spooler.model.errors import SpoolError
from spooler.model.sweep import EACH, variable_of

_PLACEHOLDER = re.compile(r"\{([\w-]*)\}")
_SHELLS = re.compile(r"(r?ba|da|z|mk|k|a|ya)?sh")
_OTHER_SHELLS = ("csh", "tcsh", "fish")
_WRAPPERS = ("flock", "su", "runuser", "sg", "script")  # they hand what follows -c to a shell
_TOKEN = re.compile(
    r"""(?P<here><<-?[ \t]*(?P<quoted>['"\\]?)(?P<end>\w+)['"]?)|<<<|\$\{|\$\(|\$'|\{[\w-]*\}|\\.|.""", re.DOTALL
)


def _name(placeholder: str, names: Collection[str]) -> str | None:
    inside = placeholder[1:-1]
    return (
        (inside or EACH)
        if _PLACEHOLDER.fullmatch(placeholder) and inside != EACH and (inside or EACH) in names
        else None
    )


def fill(text: str, values: Mapping[str, str]) -> str:
    return _PLACEHOLDER.sub(lambda match: values.get(_name(match[0], values) or "", match[0]), text)


def fill_command(words: Sequence[str], values: Mapping[str, str]) -> list[str]:
    scripts = _shell_lines(words)
    for index, shell in scripts.items():
        if shell in _OTHER_SHELLS and fill(words[index], values) != words[index]:
            raise SpoolError(f"a placeholder cannot be filled in safely for {shell}; pass it as an argument")
    return [_refer(word, values) if index in scripts else fill(word, values) for index, word in enumerate(words)]


def uses(words: Sequence[str], name: str) -> bool:
    return fill_command(words, {name: "\0"}) != list(words)


def _shell_lines(words: Sequence[str]) -> dict[int, str]:
    """Which words stand where LINE does in ``bash -e -c LINE``, also behind ``env`` or ``nice``, and for what shell."""
    found, shell, is_wrapped = {}, "", False
    in_flags = has_c = is_value = False
    for index, word in enumerate(words):
        if is_wrapped and re.fullmatch("-[a-z]*c|--command", words[index - 1]):
            found[index] = "sh"
        elif is_value:
            is_value = False
        elif in_flags and word.startswith(("-", "+")):
            is_short = not word.startswith("--")
            has_c |= is_short and "c" in word
            is_value = word[-1] in "oO" if is_short else word in ("--rcfile", "--init-file")
        elif in_flags and has_c:
            found[index] = shell
            in_flags = False
        else:
            shell = os.path.basename(word)
            in_flags, has_c = bool(_SHELLS.fullmatch(shell)) or shell in _OTHER_SHELLS, False
            is_wrapped = (is_wrapped or shell in _WRAPPERS) and not in_flags
    return found


def _refer(line: str, names: Collection[str]) -> str:
    """``${X+"$X"}`` is one word both inside double quotes and outside, so only single quotes need leaving."""
    done: list[str] = []
    opened = [""]
    documents: list[re.Match[str]] = []
    position = 0

    def reference(text: str, quote: str = "") -> str:
        name = _name(text, names)
        return f'{quote[-1:]}${{{variable_of(name)}+"${variable_of(name)}"}}{quote}' if name else text

    def outside_quotes(text: str) -> str:
        return re.sub(r"(?<![$\\])" + _PLACEHOLDER.pattern, lambda match: reference(match[0]), text)

    while token := _TOKEN.match(line, position):
        text, inside = token[0], opened[-1]
        if inside in ("'", "$'"):
            text = text if text[0] == "{" or (text[0] == "\\" and inside == "$'") else text[0]
            if text == "'":
                opened.pop()
        elif text == inside or (text, inside) == (")", "("):
            opened.pop()
        elif text in ("$(", "`"):
            opened.append(text[-1])
        elif inside == '"':
            text = text[0] if token["here"] else text
        elif text in ("'", "$'", '"', "("):
            opened.append(text)
        elif text == "#" and line[position - 1 : position] in " \t\n;":
            text = line[position:].partition("\n")[0]
        elif token["here"]:
            documents.append(token)
        position += len(text)
        done.append(reference(text, inside if "'" in inside else ""))
        while text == "\n" and documents and inside in ("", "(", "`"):
            here = documents.pop(0)
            end = re.compile(rf"^\t*{here['end']}$\n?", re.MULTILINE).search(line, position)
            body = line[position : end.end() if end else position]
            if here["quoted"] and outside_quotes(body) != body:
                raise SpoolError("a placeholder cannot be filled in a quoted here-document; pass it as an argument")
            done.append(outside_quotes(body))
            position += len(body)
    return "".join(done)
