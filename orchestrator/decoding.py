"""Turns the bytes of a file that a user saved into text, whichever program saved it."""

# These are the encodings that docs/timings.md promises. Each further candidate makes more short files read wrongly:
# with Korean among them, `250 µs` in cp1252 is a Hangul syllable.
_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_WINDOWS = ("cp1252", "cp1254", "cp1251", "cp932", "gb18030")

# Logs are full of escapes (colours) and backspaces (progress bars), and DOS ends a file with Ctrl-Z.
# chardet would take all three as signs of binary data, so it is shown spaces in their place.
_TERMINAL_CODES_AS_SPACES = bytes.maketrans(b"\x1b\x08\x1a", b"   ")


def decode(data: bytes) -> str | None:
    """Return the text in the encoding that chardet finds, or None if the bytes are not text in any that we support."""
    import chardet  # Slow to import, and `--help` reads no file.

    encoding = chardet.detect(
        data.translate(_TERMINAL_CODES_AS_SPACES),
        include_encodings=_UNICODE + _WINDOWS,
        no_match_encoding=None,
        max_bytes=len(data) + 1,
    )["encoding"]
    if encoding is None:
        return None
    return data.decode(encoding, errors="replace")  # The log of a killed job can end in half a character.
