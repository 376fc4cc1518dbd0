"""What a column's name or a cell's suffix says of a figure: `img/s/GPU`, `ms per step`, `Total time (min)`."""

import re
import unicodedata
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

Counts = Literal["item", "step", "epoch", "pass", "job"]
"""A `pass` is known to cover the data once; an `epoch` may be a fixed number of steps."""
Per = Literal["worker", "node"] | None

_SECONDS = {
    "ns|nanoseconds?": 1e-9,
    "us|\u03bcs|usecs?|microseconds?": 1e-6,
    "ms|msecs?|millis|milliseconds?": 1e-3,
    "s|secs?|seconds?": 1.0,
    "m|mins?|minutes?": 60.0,
    "h|hrs?|hours?": 3600.0,
    "d|days?": 86400.0,
}
TIME_UNIT = "|".join(_SECONDS)
WORKER = r"gpus?|workers?|devices?|cards?|ranks?|replicas?|process(?:es)?|procs?|tpus?|chips?|accelerators?|gcds?"
NODE = r"nodes?|machines?|hosts?|servers?|instances?|vms?"
STEP = r"steps?|its?|iters?|iterations?|(?:mini ?)?batch(?:es)?|updates?"
_NOUNS = {
    "samples?|examples?|ex|items?|records?|rows?": "samples",
    "images?|imgs?|ims?|pics?": "images",
    "tokens?|toks?": "tokens",
    "sequences?|seqs?|sentences?|sents?": "sequences",
    "words?": "words",
    "frames?": "frames",
}
ITEM = "|".join(_NOUNS)
_SHORT_RATES = {"fps": "frames", "ips": "images", "sps": "samples", "tps": "tokens", "wps": "words", "qps": "queries"}
MULTIPLES = {"k": 1e3, "thousand": 1e3, "thousands": 1e3, "m": 1e6, "million": 1e6, "millions": 1e6}
_TIME = r"times?|timings?|duration|elapsed|latency|runtime|walltime|wall ?clock|wall|took|mm ss|h+ mm"


@dataclass(frozen=True)
class Unit:
    """None where the words don't say."""

    is_rate: bool
    seconds: float | None = None
    counts: Counts | None = None
    many: float = 1.0
    """How many of what it counts one figure stands for: 100 in `time per 100 steps`, 1000 in `k tokens/s`."""
    per: Per = None
    noun: str | None = None


def words_of(text: str) -> str:
    """Lower-case words parted by single spaces, with `/` spelt `per`."""
    text = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", unicodedata.normalize("NFKC", text)).casefold()
    text = re.sub(r"(?<=\d),(?=\d{3})", "", text).replace("/", " per ").replace("%", " percent ")
    return " ".join(re.findall(r"[^\W_]+", text))


def has(pattern: str, words: str) -> re.Match[str] | None:
    return re.search(rf"\b(?:{pattern})\b", words)


def seconds_in(unit: str) -> float:
    return next(seconds for names, seconds in _SECONDS.items() if re.fullmatch(names, unit))


@lru_cache(maxsize=4096)
def unit_of(text: str) -> Unit | None:
    """None if the text names neither a rate nor a time."""
    words = words_of(text)
    # The batch that a heading mentions, as in `img/s (batch 32 per GPU)`, is no part of the unit.
    words = re.sub(rf"\b(?:batch(?: size)?|bs) ?\d+(?: per (?:{WORKER}))?", "", words)
    per: Per = None
    for name, pattern in (("worker", WORKER), ("node", NODE)):
        if found := has(rf"(?:per|each) (?:{pattern})", words):
            per = "worker" if name == "worker" else "node"
            words = " ".join((words[: found.start()] + words[found.end() :]).split())
    return _rate(words, per) or _time(words, per)


def _rate(words: str, per: Per) -> Unit | None:
    if found := has(rf"(?:(\w+) )?per ({TIME_UNIT})", words) or has(rf"(k?(?:{ITEM})|its?|iters) (s|sec)$", words):
        thing, seconds = found[1] or "", seconds_in(found[2])
        if has(_TIME, thing):  # `time/s` is how physicists write `time (s)`.
            return None
        scale = has(rf"({'|'.join(MULTIPLES)}|1000s?)(?: of)? {thing}", words)
        many = MULTIPLES.get(scale[1], 1e3) if scale else 1.0
        if re.fullmatch(rf"k(?:{ITEM})", thing):
            thing, many = thing[1:], 1e3
        counts = _counted(thing)
        return Unit(True, seconds, counts, many, per, _noun(thing) if counts == "item" else None)
    if found := has("|".join(_SHORT_RATES), words):
        return Unit(True, 1.0, "item", per=per, noun=_SHORT_RATES[found[0]])
    if has("throughput|thruput|tput|speed|perf|performance|^rate$", words) and not has(f"{_TIME}|{TIME_UNIT}", words):
        things = has(ITEM, words)
        return Unit(True, per=per, noun=_noun(things[0]) if things else None)
    return None


def _time(words: str, per: Per) -> Unit | None:
    units = re.findall(rf"\b(?:{TIME_UNIT})\b", re.sub(r"^min (?!per)|\b(h+ )?mm? ss?\b|\bh+ mm?\b", "", words))
    # A lone `m`, `h` or `d` is as often a million, a height or a width.
    if not has(_TIME, words) and not any(len(unit) > 1 or unit == "s" for unit in units):
        timed = has(rf"{STEP}|epochs?|pass|total|job", words) and not has("size", words)
        if not (units and timed):
            return None
    seconds = seconds_in(units[-1]) if units else 3600.0 if has("h+ mm(?! ss)", words) else None
    things = rf"{STEP}|epochs?|ep|pass(?:es)?|{ITEM}"
    counted = has(rf"(?:per|for|of) (?:(\d{{1,9}})(k)? )?(?:full |training |train )?({things})", words)
    if counted := counted or has(rf"(\d{{1,9}})(k)? (?:full )?({things})", words):
        many = (float(counted[1] or 1) or 1.0) * (1e3 if counted[2] else 1)
        is_full = has("(?:full|whole) (?:epochs?|data|dataset|pass(?:es)?)", words)
        counts = "pass" if is_full else _counted(counted[3])
        return Unit(False, seconds, counts, many, per, _noun(counted[3]) if counts == "item" else None)
    for pattern in ("full (?:pass(?:es)?|epochs?)|pass", "epochs?", STEP):
        if found := has(pattern, words):
            return Unit(False, seconds, "pass" if "full" in found[0] else _counted(found[0]))
    if has("total|whole|job|overall|to (?:train|solution|converge|convergence|accuracy)|end to end|e2e", words):
        return Unit(False, seconds, "job")
    return Unit(False, seconds, "step" if has("latency", words) else None)


def _counted(thing: str) -> Counts:
    if re.fullmatch(STEP, thing):
        return "step"
    if re.fullmatch("epochs?|ep", thing):
        return "epoch"
    return "pass" if re.fullmatch("pass(es)?", thing) else "item"


def _noun(thing: str) -> str:
    known = next((noun for names, noun in _NOUNS.items() if re.fullmatch(names, thing)), None)
    return known or (thing if thing.isalpha() and thing.endswith("s") else "samples")
