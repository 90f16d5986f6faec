"""The ranges of ranks that have been asked about, in the journal. This is a stored format.

With them, a later run can make each prompt that a row may have had, and look for its reply. So it
pays for no candidates again, even if it would now ask about them in other calls.
"""

from ...errors import JournalError
from ...journal import journal_in

VERSION = 1
_NAME = "matching ranges"


async def load() -> list[range]:
    """In order of their first rank, and then longest first."""
    session = journal_in()
    if not (session and (note := await session.read_note(_NAME))):
        return []
    if note["version"] > VERSION:
        raise JournalError("A newer release of executionkit began this job. Upgrade to go on.")
    return sorted((range(*each) for each in note["ranges"]), key=lambda e: (e.start, -e.stop))


async def add(ranges: set[range]) -> None:
    if (session := journal_in()) and not ranges <= (known := set(await load())):
        pairs = sorted([each.start, each.stop] for each in known | ranges)
        session.write_note(_NAME, version=VERSION, ranges=pairs)
