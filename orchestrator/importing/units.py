"""Reads the unit from a column's name or a cell's suffix, such as `img/s/GPU`, `ms per step` or `Total time (min)`.

Text is first brought to plain words by `words_of`, and most patterns in this package match such words.
"""

import re
import unicodedata
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

Counts = Literal["item", "step", "epoch", "pass", "job"]
"""The work that a figure counts. A `pass` is known to cover the data once; an `epoch` may be any number of steps."""
Per = Literal["worker", "node"] | None
"""Whether a figure is per worker or per node. None for a total over the whole job."""

_SECONDS = {
    "ns|nanoseconds?": 1e-9,
    "us|\u03bcs|usecs?|microseconds?": 1e-6,
    "ms|msecs?|millis|milliseconds?": 1e-3,
    "s|secs?|seconds?": 1.0,
    "m|mins?|minutes?": 60.0,
    "h|hrs?|hours?": 3600.0,
    "d|days?": 86400.0,
}
_NOUNS = {
    "samples?|examples?|ex|items?|records?|rows?": "samples",
    "images?|imgs?|ims?|pics?": "images",
    "tokens?|toks?": "tokens",
    "sequences?|seqs?|sentences?|sents?": "sequences",
    "words?": "words",
    "frames?": "frames",
}
_SHORT_RATES = {"fps": "frames", "ips": "images", "sps": "samples", "tps": "tokens", "wps": "words", "qps": "queries"}
MULTIPLES = {"k": 1e3, "thousand": 1e3, "thousands": 1e3, "m": 1e6, "million": 1e6, "millions": 1e6}

TIME_UNIT = "|".join(_SECONDS)
ITEM = "|".join(_NOUNS)
WORKER = r"gpus?|workers?|devices?|cards?|ranks?|replicas?|process(?:es)?|procs?|tpus?|chips?|accelerators?|gcds?"
NODE = r"nodes?|machines?|hosts?|servers?|instances?|vms?"
STEP = r"steps?|its?|iters?|iterations?|(?:mini ?)?batch(?:es)?|updates?"
_TIME = r"times?|timings?|duration|elapsed|latency|runtime|walltime|wall ?clock|wall|took|mm ss|h+ mm"
_SPEED = "throughput|thruput|tput|speed|perf|performance|^rate$"
_WORK = rf"{STEP}|epochs?|ep|pass(?:es)?|{ITEM}"
MEASURE_WORDS = rf"per|{_TIME}|throughput|speed|mean|avg|average|median|total|{TIME_UNIT}|{ITEM}|{STEP}"
"""Matches the words that any time or rate may be named with, and that so do not tell what was timed."""
_WHOLE_JOB = "total|whole|job|overall|to (?:train|solution|converge|convergence|accuracy)|end to end|e2e"
# These look like units of time, but are a minimum and the formats `h:mm:ss` and `h:mm`.
_NO_TIME_UNIT = r"^min (?!per)|\b(h+ )?mm? ss?\b|\bh+ mm?\b"

COUNT_IN_TEXT = re.compile(rf"(?<![\w.])\d+[ _-]?(?:x ?)?(?:{WORKER}|nodes?)(?![a-z])|(?:{WORKER})[ =_:]+\d+$", re.I)
"""Finds a count of workers or nodes in text as it was typed, such as `4 GPUs` or `gpus=4`."""


@dataclass(frozen=True)
class Unit:
    """A unit says how to turn a figure into work per second. A field is None where the words don't say."""

    is_rate: bool
    """True for work per time, and False for time per work."""
    seconds: float | None = None
    """The length of its unit of time."""
    counts: Counts | None = None
    many: float = 1.0
    """How many of what it counts one figure stands for: 100 in `time per 100 steps`, 1000 in `k tokens/s`."""
    per: Per = None
    noun: str | None = None
    """What the items are, such as `images`."""

    @property
    def likely_counts(self) -> Counts | None:
        """The kind of work that the unit counts. A rate that names none, such as `throughput`, counts items."""
        if self.counts is None and self.is_rate:
            return "item"
        return self.counts


def words_of(text: str) -> str:
    """Return the text as lower-case words parted by single spaces, with `/` spelt `per` and `%` spelt `percent`."""
    text = unicodedata.normalize("NFKC", text)
    text = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", text).casefold()  # camelCase
    text = re.sub(r"(?<=\d),(?=\d{3})", "", text)  # 1,000
    text = text.replace("/", " per ").replace("%", " percent ")
    return " ".join(re.findall(r"[^\W_]+", text))


def has(pattern: str, words: str) -> re.Match[str] | None:
    """Search `words`, as `words_of` returns them, for a regular expression that matches whole words only."""
    return re.search(rf"\b(?:{pattern})\b", words)


def seconds_in(unit: str) -> float:
    return next(seconds for names, seconds in _SECONDS.items() if re.fullmatch(names, unit))


@lru_cache(maxsize=4096)
def unit_of(text: str) -> Unit | None:
    """Return the unit that the text names, or None if it names neither a rate nor a time."""
    # The batch that a heading mentions, as in `img/s (batch 32 per GPU)`, is no part of the unit.
    words = re.sub(rf"\b(?:batch(?: size)?|bs) ?\d+(?: per (?:{WORKER}))?", "", words_of(text))
    per: Per = None
    per_worker = has(rf"(?:per|each) (?:{WORKER})", words)
    if per_worker:
        per = "worker"
        words = _without(per_worker, words)
    per_node = has(rf"(?:per|each) (?:{NODE})", words)
    if per_node:
        per = "node"
        words = _without(per_node, words)
    return _rate_unit(words, per) or _time_unit(words, per)


def _without(match: re.Match[str], words: str) -> str:
    rest = words[: match.start()] + words[match.end() :]
    return " ".join(rest.split())


def _rate_unit(words: str, per: Per) -> Unit | None:
    """Read a rate that is spelt out (`images per s`), abbreviated (`fps`) or only named (`throughput`)."""
    spelt_out = has(rf"(?:(\w+) )?per ({TIME_UNIT})", words) or has(rf"(k?(?:{ITEM})|its?|iters) (s|sec)$", words)
    if spelt_out:
        return _spelt_out_rate(words, spelt_out[1] or "", seconds_in(spelt_out[2]), per)

    abbreviation = has("|".join(_SHORT_RATES), words)
    if abbreviation:
        return Unit(is_rate=True, seconds=1.0, counts="item", per=per, noun=_SHORT_RATES[abbreviation[0]])

    if has(_SPEED, words) and not has(f"{_TIME}|{TIME_UNIT}", words):
        item = has(ITEM, words)
        noun = _noun(item[0]) if item else None
        return Unit(is_rate=True, per=per, noun=noun)
    return None


def _spelt_out_rate(words: str, work: str, seconds: float, per: Per) -> Unit | None:
    """Build the unit of so much `work` (the word before `per`) in `seconds`, with any multiple that precedes it."""
    if has(_TIME, work):  # `time/s` is how physicists write `time (s)`.
        return None
    many = 1.0
    multiple = has(rf"({'|'.join(MULTIPLES)}|1000s?)(?: of)? {work}", words)
    if multiple:
        many = MULTIPLES.get(multiple[1], 1e3)
    if re.fullmatch(rf"k(?:{ITEM})", work):  # ktokens
        work = work[1:]
        many = 1e3
    counts = _kind_of_work(work)
    noun = _noun(work) if counts == "item" else None
    return Unit(is_rate=True, seconds=seconds, counts=counts, many=many, per=per, noun=noun)


def _time_unit(words: str, per: Per) -> Unit | None:
    """Read a time, with the work that it covers: `ms per step`, `time for 100 steps`, `epoch time`."""
    time_units = re.findall(rf"\b(?:{TIME_UNIT})\b", re.sub(_NO_TIME_UNIT, "", words))
    if not _names_a_time(words, time_units):
        return None
    seconds = None
    if time_units:
        seconds = seconds_in(time_units[-1])
    elif has("h+ mm(?! ss)", words):
        seconds = 3600.0

    amount = has(rf"(?:per|for|of) (?:(\d{{1,9}})(k)? )?(?:full |training |train )?({_WORK})", words)
    amount = amount or has(rf"(\d{{1,9}})(k)? (?:full )?({_WORK})", words)
    if not amount:
        return Unit(is_rate=False, seconds=seconds, counts=_implied_work(words))

    digits, thousands, work = amount.groups()
    many = float(digits or 1) or 1.0
    if thousands:
        many *= 1e3
    counts = _kind_of_work(work)
    if has("(?:full|whole) (?:epochs?|data|dataset|pass(?:es)?)", words):
        counts = "pass"
    noun = _noun(work) if counts == "item" else None
    return Unit(is_rate=False, seconds=seconds, counts=counts, many=many, per=per, noun=noun)


def _names_a_time(words: str, time_units: list[str]) -> bool:
    if has(_TIME, words) or any(len(unit) > 1 or unit == "s" for unit in time_units):
        return True
    # A lone `m`, `h` or `d` is as often a million, a height or a width. It is a time only beside some work.
    if not time_units or has("size", words):
        return False
    return bool(has(rf"{STEP}|epochs?|pass|total|job", words))


def _implied_work(words: str) -> Counts | None:
    """Return the work that a time covers where no `per` names it, as in `step time` or `time to train`."""
    if has("full (?:pass(?:es)?|epochs?)|pass", words):
        return "pass"
    if has("epochs?", words):
        return "epoch"
    if has(STEP, words):
        return "step"
    if has(_WHOLE_JOB, words):
        return "job"
    if has("latency", words):
        return "step"
    return None


def _kind_of_work(word: str) -> Counts:
    if re.fullmatch(STEP, word):
        return "step"
    if re.fullmatch("epochs?|ep", word):
        return "epoch"
    if re.fullmatch("pass(es)?", word):
        return "pass"
    return "item"


def _noun(word: str) -> str:
    """Return the plural by which reports call these items: a known noun, any other plural, or else `samples`."""
    for names, noun in _NOUNS.items():
        if re.fullmatch(names, word):
            return noun
    if word.isalpha() and word.endswith("s"):
        return word
    return "samples"
