import pytest

from orchestrator.secrets import redact, shown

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
