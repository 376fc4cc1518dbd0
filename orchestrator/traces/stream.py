"""Parses a trace's JSON a block at a time, so that only its table, and never the whole document, is in memory."""

import codecs
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from orchestrator.errors import InputError
from orchestrator.traces.files import unzipped

MAX_BYTES = 4 * 10**9
"""Of one file's JSON, after unzipping."""
BLOCK_BYTES = 1 << 22
_LONGEST_EVENT = 1 << 25
_CUTS_TRIED = 3
_EVENTS_BEGIN = re.compile(r'\A\s*\[|"traceEvents"\s*:\s*\[')
_EVENT_ENDS = re.compile(r"\}(?=\s*,\s*\{)")
_DECODER = json.JSONDecoder(strict=False)
# Releases of the profiler have written each of these: a bare word, no value at all, and Windows' paths unescaped.
_STRING_OR_BAD_VALUE = re.compile(r'("(?:[^"\\]|\\.)*")|(?<=:)\s*(?:N/A|-?inf|-?nan)?(?=\s*[,}])')
_ESCAPE = re.compile(r'(\\["\\/]|\\u[0-9a-fA-F]{4})|\\')


class TraceStream:
    """Iterates over a file's events in lists. Afterwards `header` holds the document's other fields."""

    def __init__(self, path: Path) -> None:
        self.header: dict[str, Any] = {}
        self._path = path

    def __iter__(self) -> Iterator[list[Any]]:
        blocks = self._blocks()
        text = next(blocks, "")
        begin = _EVENTS_BEGIN.search(text)
        if not begin:
            raise InputError(f"{self._path}: holds no traceEvents. Give a file that torch.profiler exported.")
        before, text = text[: begin.end()], text[begin.end() :]
        for block in blocks:
            events, text = _whole_events(text)
            yield events
            if len(text) > _LONGEST_EVENT:
                raise self._damaged("is not valid JSON")
            text += block

        document = _parsed(before + text)
        if document is None:
            raise self._damaged("is cut short, or is not valid JSON")
        if isinstance(document, dict):
            self.header = document
            document = document.pop("traceEvents", None)
        if not isinstance(document, list):
            raise self._damaged("has no list of events")
        yield document

    def _blocks(self) -> Iterator[str]:
        decoder = codecs.getincrementaldecoder("utf-8-sig")(errors="replace")
        try:
            with self._path.open("rb") as file:
                stored_bytes = self._path.stat().st_size
                content = unzipped(file)
                while block := content.read(BLOCK_BYTES):
                    # What has been unzipped so far shows about how large the whole is, so a refusal comes at once.
                    expected_bytes = content.tell() * stored_bytes / file.tell()
                    if max(stored_bytes, content.tell(), expected_bytes / 1.5) > MAX_BYTES:
                        raise InputError(
                            f"{self._path}: too large. A trace may have {MAX_BYTES // 10**9} GB of JSON. Record "
                            "fewer steps, with schedule=torch.profiler.schedule(wait=5, warmup=2, active=5, repeat=1)."
                        )
                    yield decoder.decode(block)
        except EOFError:
            raise self._damaged("is cut short") from None
        except (OSError, zlib.error) as error:
            reason = getattr(error, "strerror", None) or error
            raise InputError(f"{self._path}: cannot be read: {reason}. Copy the file again.") from None

    def _damaged(self, how: str) -> InputError:
        return InputError(f"{self._path}: the trace {how}. Copy it again, or let the job finish writing it.")


def _whole_events(text: str) -> tuple[list[Any], str]:
    """Return the complete events with which the text begins, and the text that follows them.

    A `}, {` may also lie inside an event, or beyond the list's end. What precedes it then fails to parse as a list.
    """
    for attempt in range(1, _CUTS_TRIED + 1):
        cut = _EVENT_ENDS.search(text, max(0, len(text) - 8**attempt * 1000))
        events = _parsed(f"[{text[: cut.end()]}]") if cut else None
        if cut and events is not None:
            return events, text[text.index(",", cut.end()) + 1 :]
    return [], text


def _parsed(text: str) -> Any:
    """Return the value of a JSON text, if need be after mending the profiler's known slips. None if it has none."""
    for mend in (str, _mended):
        try:
            return _DECODER.decode(mend(text))
        except (ValueError, RecursionError):
            continue
    return None


def _mended(text: str) -> str:
    text = _ESCAPE.sub(lambda escape: escape[1] or "/", text)
    return _STRING_OR_BAD_VALUE.sub(lambda found: found[1] or "null", text)
