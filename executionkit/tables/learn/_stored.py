"""The frozen classifier's guesses and its audit, in the journal. This is a stored format.

With them, the same job again pays for nothing, and a job that was stopped goes on with the same
audit. Drawing new audits until one went well would break the guarantee.
"""

import base64

import numpy as np

from ...engine.scope import CONTEXT
from ...errors import JournalError
from ...journal import journal_in
from ._plan import Frozen

VERSION = 1
_ARRAYS = "order", "guesses", "audit", "given"


async def load(job: str) -> Frozen | None:
    session = journal_in()
    if not (session and (note := await session.read_note(_name(job)))):
        return None
    if note["version"] > VERSION:
        raise JournalError("A newer release of executionkit began this job. Upgrade to go on.")
    arrays = {each: np.frombuffer(base64.b64decode(note[each]), "<i4") for each in _ARRAYS}
    return Frozen(allowed=note["allowed"], **arrays)


def store(job: str, frozen: Frozen) -> None:
    if session := journal_in():
        data = {each: getattr(frozen, each).astype("<i4").tobytes() for each in _ARRAYS}
        texts = {name: base64.b64encode(each).decode() for name, each in data.items()}
        session.write_note(_name(job), version=VERSION, allowed=frozen.allowed, **texts)


def _name(job: str) -> str:
    place = CONTEXT.get().place
    return f"agreement {job} {place.path} {list(place.names)}"
