"""Finds the lines of a script's code that will not do in a job what they do at a prompt.

The daemon calls this on what users drop, so every pattern takes time in proportion to the text. The patterns are
compiled on first use, since few scripts hold the words that call for them.
"""

import re

CARDS = "CUDA_VISIBLE_DEVICES"
_CARDS_ADVICE = "ask for GPUs with --gpus N, and the spool sets it"
NOTE_ON_CARDS_OPTION = f"--env {CARDS} has no effect; {_CARDS_ADVICE}"

_SHELL_SETS_CARDS = (
    rf"(?m)(?:^|[;&|(])[ \t]*(?:(?:export|env|declare|-x|then|do|else|time|nohup|srun|\w+=[^\s;&|(]*)[ \t]+){{0,9}}"
    rf"(?:(?:{CARDS}=|setenv {CARDS} )(?P<value>[^\s;&|]*)|unset {CARDS}\b)"
)
_PYTHON_SETS_CARDS = (
    rf"""(?:environ\[["']{CARDS}["']\][ \t]*=(?!=)|putenv\(["']{CARDS}["'],"""
    rf"""|environ\.update\(\{{?\s*["']?{CARDS}["']?[ \t]*[:=])[ \t]*(?P<value>[^\s)}};]*)"""
)
_READS_CARDS = rf"""\$\{{?{CARDS}|(?:get|getenv)\(["']{CARDS}|environ\[["']{CARDS}["']\](?![ \t]*=[^=])"""
_SHELL_OWN_FOLDER = r"""\bdirname\b[^\n;|&]{0,60}?(?:\$0|\$\{0\}|BASH_SOURCE)|\$\{(?:0|BASH_SOURCE(?:\[0\])?)%/\*\}"""
_PYTHON_OWN_FOLDER = (
    r"\b(?:dirname|split)\(\s*(?:[\w.]{1,40}\(\s*){0,3}(?:__file__|sys\.argv\[0\])"
    r"|\(\s*(?:__file__|sys\.argv\[0\])\s*\)\)?(?:\.\w{1,20}\(\)){0,3}\.(?:parents?|with_name)\b"
    r"|\bjoin\(\s*__file__"
)
# Hydra takes a relative config_path from the script's folder.
_HYDRA_CONFIG = r"""\b(?:hydra\.main|initialize)\((?:[^()]{0,200}?\bconfig_path\s*=)?\s*["'](?!/|\w+://)"""
# Python finds the modules beside the original anyway.
_OWN_FOLDER_ON_PATH = (
    r"sys\.path\.(?:append\(|insert\(\d, ?)(?:os\.path\.dirname\((?:os\.path\.(?:abs|real)path\(__file__\)|__file__)\)"
    r"|str\(Path\(__file__\)(?:\.resolve\(\))?\.parent\))\)"
)
_PYTHON_TEXT = r'''(?s)""".*?(?:"""|\Z)|\'\'\'.*?(?:\'\'\'|\Z)|(?<!\S)\#[^\n]*'''
_SHELL_COMMENT = r"(?<!\S)#[^\n]*"


def line_that_sets_cards(text: str, is_python: bool) -> int | None:
    """Returns the number of the first line that chooses GPUs by itself.

    Hiding every card is harmless, and so is a value that the script works out from the cards that it was given.
    """
    if CARDS not in text:
        return None
    code = _code(text, is_python)
    reads_them = re.search(_READS_CARDS, code)
    for match in re.finditer(_PYTHON_SETS_CARDS if is_python else _SHELL_SETS_CARDS, code):
        value = match["value"] and match["value"].strip("\"'")
        is_worked_out = reads_them and value and not value[0].isdigit()
        if value not in ("", "-1") and not is_worked_out:
            return code.count("\n", 0, match.end()) + 1
    return None


def note_on_cards(place: str) -> str:
    return f"{place} sets {CARDS}, so the job may use GPUs that are not its own; {_CARDS_ADVICE}"


def line_that_looks_beside(text: str, is_python: bool) -> int | None:
    """Returns the number of the first line that builds a path from the folder that the script is in."""
    patterns = []
    if not is_python:
        patterns += [_SHELL_OWN_FOLDER] if "dirname" in text or "%/*" in text else []
    else:
        patterns += [_PYTHON_OWN_FOLDER] if "__file__" in text or "argv[0]" in text else []
        patterns += [_HYDRA_CONFIG] if "hydra" in text else []
    if not patterns:
        return None
    code = _code(text, is_python)
    if is_python and "sys.path." in code:
        code = re.sub(_OWN_FOLDER_ON_PATH, "", code)
    match = re.search("|".join(patterns), code)
    return code.count("\n", 0, match.start()) + 1 if match else None


def _code(text: str, is_python: bool) -> str:
    """Returns the text without comments and docstrings, with every line at its own number."""
    return re.sub(_PYTHON_TEXT if is_python else _SHELL_COMMENT, lambda match: "\n" * match[0].count("\n"), text)
