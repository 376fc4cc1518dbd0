import json

import pytest

from orchestrator.secrets import found_in, redact, redact_evident, redact_json, remember_files, remember_values, shown
from orchestrator.spec.point import Point

SECRET = "w0rd-Of-passing"


@pytest.mark.parametrize(
    "name", ["HF_TOKEN", "env.WANDB_API_KEY", "AWS_SECRET_ACCESS_KEY", "params.password", "apiKey", "PGPASSWORD"]
)
def test_a_secret_name_hides_its_value(name):
    assert SECRET not in shown(name, SECRET)


@pytest.mark.parametrize(
    "name",
    [
        "TOKENIZERS_PARALLELISM",
        "tokenizer",
        "max_tokens",
        "pad_token",
        "sort_key",
        "HF_TOKEN_PATH",
        "PWD",
        "secret_file",
    ],
)
def test_other_names_do_not(name):
    assert shown(name, "ordinary-value") == "ordinary-value"
    assert shown(name, 512) == 512


def test_a_count_of_tokens_is_no_secret():
    assert shown("params.ntoken", 50000) == 50000
    assert shown("params.password", 50000) != 50000


def test_distinct_secrets_stay_distinct():
    assert shown("TOKEN", "first-one") == shown("PASSWORD", "first-one") != shown("TOKEN", "second-one")


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        ("postgres://me:{}@db/x", "p@ss1"),
        ("train.py --hf-token {} --lr 1", "abc2"),
        ("train.py '--password={}'", "abc3"),
        ("Namespace(lr=1, api_key='{}')", "abc 4"),
        ('{{"auth_token": "{}"}}', "abc5"),
        ("GET /a?x=1&access_token={}&y=2", "abc6"),
        ("Authorization: Bearer {}", "abcdefghijklmno7"),
        ("logged in with {}.", "hf_" + "a1" * 17),
        ("logged in with \x1b[1m{}\x1b[0m", "hf_" + "a1" * 17),
        ("train.py --wandb-key {} --lr 1", "made-up"),
        ("train.py --hf-auth={}", "made-up"),
        ("train.py --db-pass {}", "abc"),
        ("train.py --acme-key {}", "v1-Zq8x7Kd93LmPa81Vt"),
        ("Namespace(wandb_key='{}')", "made-up"),
        ("s3://me:{}@bucket/x@y", "ab/cd+9"),
    ],
)
def test_a_secret_in_text_is_replaced_once(text, secret):
    hidden = redact(text.format(secret))
    assert hidden == text.format(shown("TOKEN", secret))
    assert redact(hidden) == hidden


def test_a_secret_seen_under_its_name_is_found_without_it(monkeypatch):
    shown("HF_TOKEN", "from-the-sweep-8")
    monkeypatch.setenv("MY_API_KEY", "from-the-shell-9")
    assert "from-the" not in redact("using from-the-sweep-8 and from-the-shell-9")


def test_a_short_secret_is_not_sought_in_other_text():
    shown("password", "loss")
    assert redact("the loss fell") == "the loss fell"


@pytest.mark.parametrize(
    "text",
    ["invalid token: expected a number", "max_tokens=512 --token {token}", "http://host:8265/a@b", "sha " + "ab" * 32],
)
def test_ordinary_text_stays(text):
    assert redact(text) == text


@pytest.mark.parametrize(
    "text",
    [
        "--sort-key name --text-key text --num-pass 3 --db-key id --metric-key val_top5_accuracy_epoch10",
        "--hf-auth true --auth basic --wandb-key {key} --wandb-key-file key.txt",
        "PWD=/tmp/0123456789abcdef0123 http://[::1]:8265/a@b",
        "\x1b[1;32mdone\x1b[0m",
    ],
)
def test_what_only_resembles_a_secret_stays(text):
    assert redact(text) == text


def test_a_flags_secret_is_withheld_as_a_param_and_where_a_job_prints_it():
    assert shown("params.wandb_key", "as-a-param") == shown("TOKEN", "as-a-param")
    shown("script", "train.py --db-pass on-the-line")
    assert "on-the-line" not in redact("argv ['--db-pass', 'on-the-line']")


@pytest.mark.parametrize("text", ["\x1b[1m{}\x1b[0m", "key\x1b[38;5;208m{}\x1b[K", "'\\x1b[1m{}'"])
def test_a_known_secret_is_found_beside_colour_codes(text):
    remember_values([SECRET])
    assert redact(text.format(SECRET)) == text.format(shown("TOKEN", SECRET))


def test_the_secrets_among_variables():
    environ = {"LATE_TOKEN": SECRET, "DATABASE_URL": "postgres://me:pa/ss-word@db/x", "HOME": "/root", "NO_TOKEN": ""}
    assert found_in(environ) == [SECRET, "pa/ss-word"]
    assert redact(f"logging in with {SECRET}") == f"logging in with {SECRET}"
    remember_values(found_in(environ))
    assert SECRET not in redact(f"logging in with {SECRET}")


@pytest.mark.parametrize(
    "line", ["--api-key {}", "DB_PASS={}", "--db-pass {}", "--db-pass MyPassword{}", "--data s3://me:{}/x@bucket"]
)
def test_an_id_does_not_let_a_weak_secret_be_guessed(line, monkeypatch):
    """Many values share each mark, so the id must tell no more than the mark does."""
    monkeypatch.setattr("orchestrator.secrets.marks.mark", lambda _: "<secret-000000>")
    monkeypatch.setattr("orchestrator.secrets.text.mark", lambda _: "<secret-000000>")
    lines = [f"train.py {line.format(guess)}" for guess in ("hunter2", "hunter3")]
    assert len({Point(script, "torch-ddp", "cpu", "weak", 1, 1, 8, 8).id for script in lines}) == 1


def test_what_is_hashed_does_not_depend_on_the_secrets_that_a_process_has_seen():
    remember_values([SECRET])
    assert redact_evident(f"train.py {SECRET}") == f"train.py {SECRET}"


@pytest.mark.parametrize(
    ("secret", "printed"),
    [
        ("pa\\ss/wörd+1", "pa\\\\ss/wörd+1"),
        ("pa\\ss/wörd+1", "pa\\\\ss/w\\u00f6rd+1"),
        ("pa\\ss/wörd+1", "pa%5Css%2Fw%C3%B6rd%2B1"),
        ("Vb4Tq9Xm2Rw7Hc5Nk8Jd3Fs6", "Vb4Tq9Xm2Rw7Hc5"),
        ("Vb4Tq9Xm2Rw7Hc5Nk8Jd3Fs6", "Rw7Hc5Nk8Jd3Fs6"),
    ],
)
def test_a_known_secret_is_found_escaped_or_cut_short(secret, printed):
    remember_values([secret])
    assert redact(f"got {printed}...") == f"got {shown('TOKEN', secret)}..."


def test_json_stays_json_though_a_secret_is_also_one_of_its_numbers():
    remember_values(["20240131"])
    redacted = json.loads(redact_json(json.dumps({"ts": 20240131, "name": 'say "20240131"'})))
    assert redacted == {"ts": 20240131, "name": f'say "{shown("PASSWORD", "20240131")}"'}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_secret_is_found_in_a_settings_file_however_it_was_saved(tmp_path, encoding):
    path = tmp_path / "secrets.env"
    path.write_text("DB_PASSWORD=tr0ub4dor-x\n# café\n", encoding=encoding)
    remember_files([path])
    assert "tr0ub4dor" not in redact("logging in with tr0ub4dor-x")
