"""Which uses of a value that was not computed change what a step does."""

import textwrap

import pytest

from orchestrator.simulation.steering import Place, steered_at

STEERING = [
    "if loss.item() < 0.1:  # read, steered\n    break",
    "if loss > 5:  # read, steered\n    loss.backward()",
    "value = loss.item()  # read\nmean = 0.9 * mean + value\nif mean > 5:  # steered\n    continue",
    "self.last = float(loss)  # read\nif self.last > 5:  # steered\n    optimizer.step()",
    "if loss > 5:  # read\n    skip = True\nif not skip:  # steered\n    optimizer.step()",
    "while error(model) > 1e-3:  # read, steered\n    refine()",
    "kept = int(mask.sum())  # read\nmodel(batch[:kept])  # steered",
    "counts = chosen.tolist()  # read\nparts = tokens.split(counts)  # steered",
    "for _ in range(int(depth)):  # read, steered\n    refine()",
    "value = loss.item()  # read\nif math.isnan(value) or value > 100:  # steered\n    continue",
]
HARMLESS = [
    "picked = output.argmax(1).cpu()  # read\nfor row in range(len(picked)):\n    labels.view(picked.shape[0])",
    "total += loss.item()  # read\nif step % 10 == 0:\n    log(total)\n    evaluate()",
    "value = loss.item()  # read\nif not math.isfinite(value):\n    continue",
    "value = loss.item()  # read\nif value != value:\n    break",
    "if math.isnan(loss.item()):  # read\n    break",
    "if loss.item() > 100:  # read\n    raise RuntimeError(describe(loss))",
    "if loss.item() < best:  # read\n    best = loss.item()\n    print(f'best: {best}')",
    "correct += (output.argmax(1) == labels).sum().item()  # read\nmodel(batch[:size])",
    "if step % 10 == 0:\n    print(loss.item())  # read\n    save()",
    "value = loss.item()  # read\nif value is not None:\n    report(value)",
    "losses[step] = loss.item()  # read\nif step > 10:\n    break",
]


def places(path, source, mark):
    path.write_text(source)
    return [
        Place(str(path), number) for number, line in enumerate(source.splitlines(), 1) if mark in line.partition("#")[2]
    ]


@pytest.mark.parametrize("body", STEERING + HARMLESS)
def test_a_value_is_followed_through_its_loop(tmp_path, body):
    source = "for step, batch in enumerate(loader):\n" + textwrap.indent(body, "    ") + "\n"
    path = tmp_path / "train.py"
    steered = steered_at(tuple(places(path, source, "read")))
    assert [steered] == (places(path, source, "steered") or [None])


def test_a_returned_value_is_followed_in_the_caller(tmp_path):
    source = textwrap.dedent("""
        def train_step():
            return loss.item()  # read
        for batch in loader:
            value = train_step()  # read
            if value < 0.1:  # steered
                break
    """)
    path = tmp_path / "train.py"
    assert [steered_at(tuple(places(path, source, "read")))] == places(path, source, "steered")


def test_what_is_decided_after_the_loop_changes_no_step(tmp_path):
    source = textwrap.dedent("""
        for epoch in range(9):
            for batch in loader:
                total += loss.item()  # read
            if total < best:
                torch.save(model, "best.pt")
    """)
    assert steered_at(tuple(places(tmp_path / "train.py", source, "read"))) is None


def test_what_a_library_logs_in_its_own_loop_does_not_reach_the_caller(tmp_path):
    library = "def train():\n  for batch in loader:\n    if loss.item() > 1:  # read\n      show()\n  return loss\n"
    script = "result = train()  # read\nif result:\n    save()\n"
    stack = (*places(tmp_path / "library.py", library, "read"), *places(tmp_path / "train.py", script, "read"))
    assert steered_at(stack, frozenset([stack[0].file])) is None
