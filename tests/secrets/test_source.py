import random
import string
from pathlib import Path

import pytest

from orchestrator.secrets import WITHHELD, Listing, redact, redact_known, redact_lines, remember_files
from orchestrator.secrets.looks import random_parts
from orchestrator.sweep.sources import sources
from orchestrator.trial.frames import PACKAGE
from tests.secrets.cases import BY_LOOK, BY_PLACE, HARMLESS, RANDOM, WEAK

CASES = {name: (source, WEAK) for name, source in BY_PLACE.items()}
CASES |= {name: (source, RANDOM) for name, source in BY_LOOK.items()}


def listed(source):
    listing = Listing(source)
    return "\n".join(listing.line(number) for number in range(1, len(listing) + 1))


def unmarked(text):
    return WITHHELD.sub("*", text)


@pytest.mark.parametrize(("source", "secret"), CASES.values(), ids=CASES)
def test_a_secret_is_withheld_from_the_listing_and_from_what_the_script_prints(source, secret):
    assert secret not in listed(source.replace("@@", secret))
    assert unmarked(redact(f"using {secret} now")) == "using * now"


@pytest.mark.parametrize("source", HARMLESS)
def test_harmless_source_stays(source):
    assert listed(source) == source
    assert redact_lines([source]) == [source]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ('get(url, auth=("admin", "abc"), timeout="long")', 'get(url, auth=("admin", "*"), timeout="long")'),
        ('é = "é"; password = f"abc{user}def"  # why', 'é = "é"; password = f"*{user}*"  # why'),
        ('key = os.getenv("WANDB_API_KEY", "abc")', 'key = os.getenv("WANDB_API_KEY", "*")'),
        ('headers = {"Authorization": "Bearer abc"}', 'headers = {"Authorization": "Bearer *"}'),
        ('url = "postgres://me:abc@db/x"', 'url = "postgres://me:*@db/x"'),
        ('x = ("hf_" "abcdefghijk"  # why\n     "lmnopqrstuv")', 'x = ("*" "*"  # why\n     "*")'),
        ("secret = '''a\n  b\n'''", "secret = '''*\n  *\n'''"),
        ('fetch(key="Tulip-Garden-77", sort_key="top5")', 'fetch(key="*", sort_key="top5")'),
        ("# Use the password Tulip-Garden-77 for this.", "# Use the password * for this."),
        ("password = 246810", "password = *"),
        ('def f():\n    w = "kept"\ndef g(w):\n    login(w)', 'def f():\n    w = "kept"\ndef g(w):\n    login(w)'),
    ],
)
def test_only_the_secret_is_withheld(source, expected):
    assert unmarked(listed(source)) == expected
    assert redact_lines(listed(source).split("\n")) == listed(source).split("\n")


def test_a_traceback_quotes_a_secret_as_it_is_spelled_and_a_script_prints_its_value():
    Listing('login("pear")\npassword = "fig\\x2dand" + "-date"')
    assert unmarked(redact_known('login("pear") "fig\\x2dand" fig-and-date, a pear')) == 'login(*) "*" *, a pear'


@pytest.mark.parametrize(
    "line", ['    "X-Api-Key": "@@",', '    auth=("me", "@@"))', 'def f(token: str = "@@",', 'with login("@@"):']
)
def test_one_line_of_a_statement_is_read_alone(line):
    assert [*map(unmarked, redact_lines([line.replace("@@", WEAK)]))] == [line.replace("@@", "*")]


@pytest.mark.parametrize(
    "files",
    [
        {"a.py": "from b import WORD as w\nlogin(w)", "b.py": 'WORD = "@@"'},
        {"a.py": "import b\nlogin(token=b.WORD)", "b.py": 'WORD = "@@"'},
        {"a.py": 'from b import fetch\nfetch("@@")', "b.py": "def fetch(w):\n    get(auth=('me', w))"},
        {"run.sh": "export HF_TOKEN=@@"},
        {"run.sh": ': "${WANDB_API_KEY:=@@}"'},
        {"run.sh": 'DB_PASS="${1:-@@}"'},
        {"run.sh": "W='@@'\npython train.py --api-key \\\n  \"$W\""},
        {"run.sh": "wandb login --relogin @@"},
        {"run.sh": "curl -s -u me:@@ $URL"},
        {"run.sh": "docker login -u me -p @@ registry"},
        {".env.local": "PASSWORD = @@"},
        {"config.yaml": "db:\n  password:   @@"},
        {"config.json": '{"api_key":"@@"}'},
        {"hf_token.txt": "@@\n"},
    ],
)
def test_secrets_are_followed_through_the_users_files(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).write_text(text.replace("@@", WEAK))
    remember_files([tmp_path / "gone.py", *tmp_path.iterdir()])
    assert unmarked(redact(f"+ W={WEAK}")) == "+ W=*"


def passed_along(value, names, each_also=""):
    lines = [f'v0 = "{value}"']
    lines += [f"v{number + 1} = v{number}; {each_also.format(number + 1)}" for number in range(names)]
    return "\n".join([*lines, f"password = v{names}"])


def test_a_word_is_followed_through_any_number_of_names_that_have_one_value():
    assert "sesame" not in listed(passed_along("sesame", 30))


@pytest.mark.parametrize(
    ("value", "forks", "stays"), [("sesame", 3, False), ("workers", 4, True), ("x7#kq2Lp9", 30, False)]
)
def test_many_forks_do_not_make_a_secret_of_every_word(value, forks, stays):
    assert (value in listed(passed_along(value, forks, each_also="v{} = other()"))) == stays


def test_this_package_is_not_read_as_the_users_source(tmp_path):
    job = tmp_path / "job.py"
    job.write_text("import orchestrator")
    assert list(sources([job], [Path(PACKAGE).parent])) == [job]


def test_what_a_shell_script_only_refers_to_stays(tmp_path):
    text = 'export HF_TOKEN="$(cat ~/.token)" TEXT_KEY=sentence\npython train.py --token "$HF_TOKEN" --sort-key length'
    (tmp_path / "run.sh").write_text(text)
    remember_files([tmp_path / "run.sh"])
    assert redact_known(text) == text


@pytest.mark.parametrize(
    ("alphabet", "length"),
    [
        (string.ascii_letters + string.digits, 20),
        (string.ascii_lowercase + string.digits, 32),
        (string.ascii_letters, 32),
        ("0123456789abcdef", 32),
        (string.ascii_letters + string.digits + "+/", 40),
        (string.ascii_letters + string.digits + "-_", 43),
    ],
)
def test_nearly_all_generated_keys_look_random(alphabet, length):
    generator = random.Random(0)
    keys = ["".join(generator.choices(alphabet, k=length)) for _ in range(500)]
    withheld = [key for key in keys if sum(map(len, random_parts(key))) >= length - 8]
    assert len(withheld) >= 0.97 * len(keys)
