"""Fills placeholders such as ``{lr}`` and ``{}`` into a task's command.

A value is never put into text that a shell will read. Such text gets a reference to the variable that holds the value.
Braces after a ``$`` are never a placeholder: ``${lr}`` belongs to a shell, or to a program such as Hydra.
"""

import os
import re
from bisect import bisect_right
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache

from spooler.model.errors import SpoolError
from spooler.model.sweep import EACH, variable_of

_PLACEHOLDER = re.compile(r"(?<!\$)\{([\w-]*)\}")
_SHELLS = re.compile(r"(r?ba|da|z|mk|k|a|ya)?sh")
_OTHER_SHELLS = ("csh", "tcsh", "fish")
_WRAPPERS = ("flock", "su", "runuser", "sg", "script")  # they hand what follows -c to a shell
_TOKEN = re.compile(
    r"""(?P<here><<-?[ \t]*(?P<quoted>['"\\]?)(?P<end>\w+)['"]?)|<<<|\$\{|\$\(|\$'|\{[\w-]*\}|\\.|.""", re.DOTALL
)
_IN_DOCUMENT = re.compile(r"(?<!\\)" + _PLACEHOLDER.pattern)
_REST_OF_LINE = re.compile(".*")
_LITERAL_DOCUMENT = "<<"


def _input_name(placeholder: str, names: Collection[str]) -> str | None:
    """Returns the name of the input that a placeholder stands for, or None if it is not among ``names``."""
    inside = placeholder[1:-1]
    return (
        (inside or EACH)
        if _PLACEHOLDER.fullmatch(placeholder) and inside != EACH and (inside or EACH) in names
        else None
    )


def fill(text: str, values: Mapping[str, str]) -> str:
    return _PLACEHOLDER.sub(lambda match: values.get(_input_name(match[0], values) or "", match[0]), text)


def before_placeholder(text: str, names: Collection[str]) -> str:
    """Returns the start of the text that is the same for every task, which is all of it if it has no placeholder."""
    return next((text[: match.start()] for match in _PLACEHOLDER.finditer(text) if _input_name(match[0], names)), text)


def fill_command(words: Sequence[str], values: Mapping[str, str]) -> list[str]:
    if "{" not in "".join(words):
        return list(words)
    scripts = _shell_lines(words)
    for index, shell in scripts.items():
        if shell in _OTHER_SHELLS and fill(words[index], values) != words[index]:
            raise SpoolError(f"a placeholder cannot be filled in safely for {shell}; pass it as an argument")
    return [
        _fill_with_variables(word, values) if index in scripts else fill(word, values)
        for index, word in enumerate(words)
    ]


def uses(words: Sequence[str], name: str) -> bool:
    """Tells whether the command has a placeholder for the input ``name``."""
    return ("{}" if name == EACH else f"{{{name}}}") in _placeholders_in(tuple(words))


@lru_cache(maxsize=1)  # a grid asks about each of its names in turn
def _placeholders_in(words: tuple[str, ...]) -> set[str]:
    scripts, found = _shell_lines(words), set[str]()
    for index, word in enumerate(words):
        is_read = index in scripts and scripts[index] not in _OTHER_SHELLS
        matches = (match for match, _ in _shell_placeholders(word)) if is_read else _PLACEHOLDER.finditer(word)
        found.update(match[0] for match in matches)
    return found


def _shell_lines(words: Sequence[str]) -> dict[int, str]:
    """Finds the words that a shell will read as code, and returns the shell's name by each word's index.

    Such a word stands where LINE does in ``bash -e -c LINE``, also behind ``env`` or ``nice``.
    """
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


def _fill_with_variables(line: str, names: Collection[str]) -> str:
    """Replaces each placeholder in a shell line by a reference to the variable that holds its value.

    ``${X+"$X"}`` is one word both inside double quotes and outside, so only single quotes must be closed around it.
    """
    done, position = [], 0
    for match, quote in _shell_placeholders(line):
        if name := _input_name(match[0], names):
            if quote == _LITERAL_DOCUMENT:
                raise SpoolError("a placeholder cannot be filled in a quoted here-document; pass it as an argument")
            variable = variable_of(name)
            done += [line[position : match.start()], f'{quote[-1:]}${{{variable}+"${variable}"}}{quote}']
            position = match.end()
    return "".join(done) + line[position:]


def _shell_placeholders(line: str) -> Iterator[tuple[re.Match[str], str]]:
    """Yields each placeholder of a shell line, with the quote that it stands in if the shell expands nothing there.

    The quote is ``'``, ``$'`` or ``_LITERAL_DOCUMENT``. Everywhere else it is empty.
    """
    opened = [""]
    documents: deque[re.Match[str]] = deque()
    position, ends = 0, _document_ends(line)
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
            text = next(_REST_OF_LINE.finditer(line, position))[0]
        elif token["here"]:
            documents.append(token)
        position += len(text)
        if _PLACEHOLDER.fullmatch(line, token.start(), position):  # in the line, since a quoted $ may come before it
            yield token, inside if "'" in inside else ""
        while text == "\n" and documents and inside in ("", "(", "`"):
            here = documents.popleft()
            later = ends.get(here["end"], [])
            # With no end line, the << was an arithmetic shift.
            end = next(iter(later[(first := bisect_right(later, position)) : first + 1]), position)
            for match in _IN_DOCUMENT.finditer(line, position, end):
                yield match, _LITERAL_DOCUMENT if here["quoted"] else ""
            position = end


def _document_ends(line: str) -> dict[str, list[int]]:
    """Finds the lines that could end a here-document: for each word alone on a line, where those lines end."""
    ends: dict[str, list[int]] = {}
    for match in re.finditer(r"^\t*(\w+)$\n?", line, re.MULTILINE):
        ends.setdefault(match[1], []).append(match.end())
    return ends
