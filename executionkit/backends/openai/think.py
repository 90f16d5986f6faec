"""Separating a leading `<think>` block from the answer, however the text is split.

If the chat template opens the block in the prompt, the thinking is streamed as text. It moves to
`reasoning` only in the final reply.
"""

from ..._parsing.json_text import without_thinking

_OPEN, _CLOSE = "<think>", "</think>"


class ThinkSplitter:
    """Appends what it is fed to `text` or to `reasoning`, holding back what may be half a tag."""

    def __init__(self, text: list[str], reasoning: list[str]) -> None:
        self._text, self._reasoning = text, reasoning
        self._state = "start"  # Then "answer", or "thought", "gap" and "answer".
        self._blank: list[str] = []
        self._held = ""
        self._thought = False

    def feed(self, piece: str) -> None:
        piece, self._held = self._held + piece, ""
        if self._state == "start":
            start = piece.lstrip()
            if start.startswith(_OPEN):
                self._state, self._thought, piece = "thought", True, start.removeprefix(_OPEN)
            elif _OPEN.startswith(start):
                self._blank.append(piece[: len(piece) - len(start)])
                self._held = start
                return
            else:
                self._state, piece = "answer", "".join(self._blank) + piece
        if self._state == "thought":
            thought, closed, piece = piece.partition(_CLOSE)
            if closed:
                self._state = "gap"
            else:
                thought, self._held = thought[: -len(_CLOSE)], thought[-len(_CLOSE) :]
            self._reasoning.append(thought)
        if self._state == "gap" and (piece := piece.lstrip()):
            self._state = "answer"
        if piece:
            self._text.append(piece)

    def flush(self) -> None:
        """Release what was held back, once no more can come."""
        if self._state == "thought":
            self._reasoning.append(self._held)
        elif self._state == "start" and (rest := "".join(self._blank) + self._held):
            self._text.append(rest)
        self._state, self._held = "answer", ""

    def finish(self) -> None:
        if self._thought:
            self._reasoning[:] = ["".join(self._reasoning).strip()]
        elif not self._reasoning and _CLOSE in (text := "".join(self._text)):
            # A template that opens the block in the prompt leaves only its end.
            answer = without_thinking(text)
            thought = text.removesuffix(answer).strip()
            if thought.endswith(_CLOSE):  # Other tags may have been asked for.
                self._reasoning[:] = [thought.removesuffix(_CLOSE).strip()]
                self._text[:] = [answer.lstrip()]
