"""Training loops whose samples are not the model's rows, or whose passes without gradients are not validation.

Each runs in a forked process under the hooks alone. What the hooks saw is printed as JSON, by the loop's name.
"""

import contextlib
import io
import itertools
import json
import multiprocessing
import time
import traceback
import tracemalloc
import warnings
from collections.abc import MutableMapping

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader

from orchestrator.hooks import events
from orchestrator.hooks.torch.steps import TorchObserver

LOOPS = {}
torch.manual_seed(0)
vectors = torch.randn(20, 8)
documents = [torch.randint(1, 50, (length,)) for length in range(5, 25)]
model = nn.Linear(8, 8)
language_model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 50))
weights = [*model.parameters(), *language_model.parameters()]
optimizer = torch.optim.SGD(weights, 1e-3)  # Its imports are paid once, before the forks.


def loop(function):
    LOOPS[function.__name__] = function
    return function


def learn(*batches, network=model):
    optimizer.zero_grad()
    for batch in batches:
        network(batch).square().mean().backward()
    optimizer.step()


def pairs_of(batch):
    return torch.cat([batch, -batch])


def two_epochs(loader):
    return itertools.chain(loader, loader)


# What a sample is


@loop
def pairs():
    for batch in two_epochs(DataLoader(vectors, 6)):
        learn(pairs_of(batch))


@loop
def pairs_from_persistent_workers():
    loader = DataLoader(vectors, 6, num_workers=1, persistent_workers=True, multiprocessing_context="fork")
    next(iter(loader))
    for batch in two_epochs(loader):
        learn(pairs_of(batch))


def labelled_and_not():
    return zip(DataLoader(vectors[:8], 2), DataLoader(vectors, 5), strict=True)


@loop
def two_loaders_joined():
    for labelled, other in labelled_and_not():
        learn(torch.cat([labelled, other]))


@loop
def two_loaders_in_one_backward_pass():
    for labelled, other in labelled_and_not():
        (model(labelled).mean() + model(other).mean()).backward()
        optimizer.step()


@loop
def two_loaders_with_two_views_of_one():
    for labelled, other in labelled_and_not():
        (model(other).mean() + model(-other).mean() + model(labelled).mean()).backward()
        optimizer.step()


@loop
def pairs_fetched_ahead():
    for batch in two_epochs(Accelerator(cpu=True).prepare(DataLoader(vectors, 6))):
        learn(pairs_of(batch))


@loop
def pairs_with_a_reference_model():
    reference = nn.Linear(8, 8).eval()
    for batch in two_epochs(DataLoader(vectors, 6)):
        with torch.no_grad():
            reference(pairs_of(batch))
        learn(pairs_of(batch))


@loop
def pairs_with_three_teachers():
    teachers = [nn.Linear(8, 8).eval() for _ in range(3)]
    for batch in two_epochs(DataLoader(vectors, 6)):
        with torch.no_grad():
            for teacher in teachers:
                teacher(pairs_of(batch))
        learn(pairs_of(batch))


@loop
def pairs_after_a_pass_for_statistics():
    mean = torch.cat(list(DataLoader(vectors, 3))).mean()
    for batch in two_epochs(DataLoader(vectors, 6)):
        learn(pairs_of(batch - mean))


@loop
def pairs_with_validation():
    for batch in two_epochs(DataLoader(vectors, 6)):
        with torch.no_grad():
            for held_out in DataLoader(vectors + 1, 5):
                model(held_out)
        learn(pairs_of(batch))


@loop
def pairs_with_accumulation():
    batches = iter(DataLoader(vectors, 3))
    while group := list(itertools.islice(batches, 2)):
        learn(*map(pairs_of, group))


@loop
def two_passes_over_one_batch():
    for batch in two_epochs(DataLoader(vectors, 6)):
        learn(batch, batch)


@loop
def packed_by_the_loader():
    for ids in two_epochs(DataLoader(documents, 6, collate_fn=lambda rows: torch.cat(rows)[None])):
        learn(ids[:, :-1], network=language_model)


@loop
def packed_in_the_loop():
    for rows in two_epochs(DataLoader(documents, 6, collate_fn=list)):
        learn(torch.cat(rows)[None], network=language_model)


@loop
def packed_to_a_token_budget():
    sizes = [range(9), range(9, 14), range(14, 18), range(18, 20)]
    for ids in DataLoader(documents, batch_sampler=sizes, collate_fn=lambda rows: torch.cat(rows)[None]):
        learn(ids, network=language_model)


class Graphs:
    def __init__(self, nodes):
        self.features = torch.randn(sum(map(len, nodes)), 8)


@loop
def graphs():
    class Network(nn.Sequential):
        def forward(self, batch):
            return super().forward(batch.features)

    for batch in two_epochs(DataLoader(documents, 6, collate_fn=Graphs)):
        learn(batch, network=Network(model))


@loop
def nodes_of_graphs():
    for batch in two_epochs(DataLoader(documents, 6, collate_fn=Graphs)):
        learn(batch.features)


@loop
def a_ranks_slice():
    for batch in DataLoader(vectors, 4):
        learn(batch[::4])


@loop
def every_other_batch():
    for batch in itertools.islice(DataLoader(vectors, 2), 0, None, 2):
        learn(batch)


@loop
def batches_made_by_the_data_set():
    for batch in DataLoader(vectors.view(4, 5, 8), 1):
        learn(batch[0])


@loop
def no_batching():
    for batch in DataLoader(vectors.view(4, 5, 8), None):
        learn(batch)


@loop
def batches_joined_in_the_loop():
    batches = iter(DataLoader(vectors, 2))
    for one, other in zip(batches, batches, strict=True):
        learn(torch.cat([one, other]))


@loop
def a_loader_only_for_validation():
    for _ in range(3):
        learn(torch.randn(12, 8))
        model.eval()
        model(next(iter(DataLoader(vectors, 6))))
        model.train()


# Generation and validation


def rollout(steps=6):
    """Return the observations of a simulator that only NumPy sees."""
    observations = [torch.randn(2, 8)]
    for _ in range(steps):
        with torch.no_grad():
            action = model(observations[-1]).numpy()
        observations.append(torch.tensor(action / 2) + torch.randn(2, 8))
    return torch.cat(observations[:-1])


def learn_in_three_steps(data):
    for part in data[torch.randperm(len(data))].chunk(3):
        learn(part)


@loop
def rollouts():
    for _ in range(3):
        learn_in_three_steps(rollout())


@loop
def rollouts_in_eval_mode():
    for _ in range(3):
        model.eval()
        data = rollout()
        model.train()
        learn_in_three_steps(data)


@loop
def rollouts_that_begin_before_the_loop():
    data = rollout()
    for _ in range(3):
        learn_in_three_steps(data)
        data = rollout()


@loop
def rollouts_through_a_loader():
    for _ in range(3):
        for part in DataLoader(rollout(), 4, shuffle=True):
            learn(part)


@loop
def rollouts_and_test_episodes():
    for _ in range(3):
        rollout()
        learn_in_three_steps(rollout())


@loop
def completions_of_prompts():
    for prompts in DataLoader(torch.randint(50, (6, 4)), 2):
        ids = newest = prompts.repeat(6, 1)
        for _ in range(5):
            with torch.inference_mode():
                newest = language_model(newest)[:, -1].softmax(-1).multinomial(1)
            ids = torch.cat([ids, newest], 1)
        for part in ids.chunk(3):
            learn(part, network=language_model)


@loop
def pairs_with_targets_made_once():
    with torch.no_grad():
        began = time.perf_counter()
        for batch in vectors.split(2):
            model(batch)
    set_up_s = time.perf_counter() - began
    for batch in two_epochs(DataLoader(vectors, 6)):
        learn(pairs_of(batch))
        time.sleep(6 * set_up_s)


@loop
def validation_first():
    for _ in range(3):
        rollout()
        learn_in_three_steps(torch.randn(12, 8))


@loop
def validation_on_the_training_tensor():
    for _ in range(3):
        with torch.no_grad():
            model(vectors[:12])
        learn_in_three_steps(vectors[:12])


@loop
def validation_on_the_training_loader():
    loader = DataLoader(vectors[:12], 4, shuffle=True)
    for _ in range(3):
        with torch.no_grad():
            for batch in loader:
                model(batch)
        for batch in loader:
            learn(batch)


@loop
def validation_on_windows_of_the_training_text():
    windows = torch.randint(50, (16,)).unfold(0, 8, 1)
    for _ in range(3):
        for _ in range(20):
            with torch.no_grad():
                language_model(windows[torch.randint(9, (4,))])
        for _ in range(3):
            learn(windows[torch.randint(9, (4,))], network=language_model)


# What the hooks must leave as it is


@loop
def a_long_validation_first():
    tracemalloc.start()
    with torch.no_grad():
        for _ in range(20):
            language_model(torch.randint(50, (8, 1024)))
    assert tracemalloc.get_traced_memory()[0] < 5e6
    learn(vectors)


class Outputs(MutableMapping):
    def __init__(self, **entries):
        self.entries = entries

    def __getitem__(self, key):
        return self.entries[key]

    def __setitem__(self, key, value):
        self.entries[key] = value

    def __delitem__(self, key):
        del self.entries[key]

    def __iter__(self):
        return iter(self.entries)

    def __len__(self):
        return len(self.entries)


@loop
def outputs_in_containers_of_their_own():
    def wrap(_model, _inputs, output):
        return Outputs(loss=output.mean(), size=output.shape, packed=nn.utils.rnn.pack_sequence([output]))

    model.register_forward_hook(wrap)
    model(vectors)["loss"].backward()
    optimizer.step()


@loop
def a_traced_model_and_a_saved_output():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", DeprecationWarning)
        torch.jit.trace(model, vectors)
        torch.save(model(vectors), io.BytesIO())
    assert not caught, caught[0]
    learn(vectors)


INSTALLED_TRAINER = """
import weakref
def frees_its_checkpoint():
    checkpoint = torch.ones(3)
    alive = weakref.ref(checkpoint)
    DataLoader(vectors)
    del checkpoint
    return alive() is None
"""


@loop
def an_installed_trainer_that_deletes_its_checkpoint():
    names = dict(globals())
    exec(compile(INSTALLED_TRAINER, "/site-packages/trainer.py", "exec"), names)
    assert names["frees_its_checkpoint"]()
    learn(vectors)


# What a step is


@loop
def an_update_that_ran_out_of_memory():
    def closure():
        raise MemoryError

    with contextlib.suppress(MemoryError):
        optimizer.step(closure)
    for _ in range(5):
        learn(vectors)


@loop
def an_optimizer_for_each_weight():
    deep = nn.Sequential(*(nn.Linear(8, 8) for _ in range(25)))
    optimizers = {weight: torch.optim.SGD([weight], 0.0) for weight in deep.parameters()}
    for weight in deep.parameters():
        weight.register_post_accumulate_grad_hook(lambda weight: optimizers[weight].step())
    for _ in range(5):
        deep(vectors).mean().backward()


@loop
def an_actor_updated_twice_in_every_second_step():
    actor = nn.Linear(8, 8)
    actors_optimizer = torch.optim.SGD(actor.parameters(), 1e-3)
    for step in range(6):
        replayed = torch.randn(4, 8)
        learn(replayed)
        for _ in range(2 * (step % 2)):
            model(actor(replayed)).mean().backward()
            actors_optimizer.step()


@loop
def accumulating_on_one_tensor():
    for _ in range(3):
        learn(vectors, vectors)


def observe(name, results):
    steps = []
    inferred = []

    def stepped(event):
        steps.append({**event.count._asdict(), "generated": event.generation_s > 0, "inferred": bool(inferred)})
        inferred.clear()

    global optimizer
    TorchObserver()
    optimizer = torch.optim.SGD(weights, 1e-3)
    events.subscribe(events.Stepped, stepped)
    events.subscribe(events.InferencePass, inferred.append)
    try:
        LOOPS[name]()
    except Exception:
        steps = traceback.format_exc()
    results.send(steps)


if __name__ == "__main__":
    seen = {}
    for name in LOOPS:
        receiver, sender = multiprocessing.Pipe()
        process = multiprocessing.get_context("fork").Process(target=observe, args=(name, sender))
        process.start()
        sender.close()
        seen[name] = receiver.recv()
        process.join()
    print(json.dumps(seen))
