"""The text in a file that a user saved, whichever program saved it."""

# Each further candidate makes more short files read wrongly: with Korean, `250 µs` in cp1252 is a Hangul syllable.
_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1252", "cp1254", "cp1251", "cp932", "gb18030"),
)


def decode(data: bytes) -> str:
    import chardet  # Slow to import, and `--help` reads no file.

    found = chardet.detect(data, include_encodings=_ENCODINGS, max_bytes=len(data) + 1)
    return data.decode(found["encoding"] or "utf-8", errors="replace")  # Binary data has no encoding.
