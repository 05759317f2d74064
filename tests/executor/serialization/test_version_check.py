import subprocess

import pytest

from harness import REPOSITORY, python_or_skip

CHECK = """
import os, sys, types, warnings
import spooler.executor.serialization.version_check as bytecode

def codes(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from codes(constant)

warnings.simplefilter("ignore")
folder, checked = os.path.dirname(os.__file__), 0
for name in sorted(os.listdir(folder))[::3]:
    if name.endswith(".py"):
        for code in codes(compile(open(os.path.join(folder, name), "rb").read(), name, "exec")):
            fields = [None] * (18 if sys.version_info >= (3, 11) else 16)
            fields[6], fields[13] = code.co_code, getattr(code, "co_linetable", None) or code.co_lnotab
            assert bytecode.is_native(tuple(fields)), code
            checked += 1
print(checked)
"""


@pytest.mark.parametrize("minor", range(9, 15))
def test_standard_library_is_never_taken_for_foreign_code(minor):
    command = [python_or_skip(minor), "-B", "-c", CHECK]
    assert int(subprocess.check_output(command, cwd=REPOSITORY)) > 1000
