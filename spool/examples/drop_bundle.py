"""Drop a map/function/argument bundle: python drop_bundle.py INBOX

Only cloudpickle is needed. A pickled function suits one version of Python, so the bundle is made here and not shipped.
"""

import sys
from collections import Counter
from pathlib import Path

import cloudpickle


def commonest_words(path, top):
    return Counter(path.read_text().split()).most_common(top)


inbox = Path(sys.argv[1])
bundle = inbox / ".words"  # the daemon leaves names that start with a dot alone
bundle.mkdir()
(bundle / "text.txt").write_text("drop a job and a result comes back a moment after the drop\n")
(bundle / "function").write_bytes(cloudpickle.dumps(commonest_words))
(bundle / "argument").write_bytes(cloudpickle.dumps({"args": [Path("/data/corpus.txt")], "kwargs": {"top": 2}}))
(bundle / "map").write_bytes(cloudpickle.dumps({"/data/corpus.txt": "text.txt"}))
bundle.rename(inbox / "words")  # renamed into place, it is taken at once
