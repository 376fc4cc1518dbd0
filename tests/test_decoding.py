"""A file gives the text that was saved in it, or none."""

import pytest

from orchestrator.decoding import decode

TEXTS = {
    "table": "model,gpus,time\nréseau,1,250 µs\n",
    "coloured log": "\x1b[1mréseau\x1b[0m on 2 GPUs\n\x1b[32m250 µs/step\x1b[0m\n",
    "progress bar": "réseau 1/2 250 µs/step" + "\b" * 22 + "réseau 2/2 240 µs/step\n",
    "DOS end of file": "model,gpus,time\r\nréseau,1,250 µs\r\n\x1a",
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("kind", TEXTS)
def test_text_comes_back_as_it_was_saved(kind, encoding):
    assert decode(TEXTS[kind].encode(encoding)) == TEXTS[kind]


def test_ascii_with_no_words_is_text():
    assert decode(b"\n") == "\n"


def test_a_log_that_ends_in_half_a_character_keeps_the_rest():
    assert decode("réseau: 250 µs\nré".encode()[:-1]) == "réseau: 250 µs\nr\ufffd"


@pytest.mark.parametrize("data", [bytes(range(256)) * 9, b"name: \x81 \x98 \xff\n"])
def test_bytes_that_fit_no_encoding_are_not_guessed_at(data):
    assert decode(data) is None
