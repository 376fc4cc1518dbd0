"""Real ranks are made to take rare branches: together, and never on to what follows training."""

import pytest

from orchestrator.profiling.task import ProfileTask
from orchestrator.spec.profile import Schedule
from orchestrator.spec.recurring import unseen_from
from tests.probe.test_watching import script

SCHEDULE = Schedule(0.3, epoch_steps=12)


def test_ranks_take_a_branch_together_and_a_checkpoint_weighs_what_its_file_does(measure):
    source = script("""
        dist.init_process_group("gloo")
        net = torch.nn.Linear(500, 500, bias=False)
        model, optimizer = torch.nn.parallel.DistributedDataParallel(net), torch.optim.SGD(net.parameters(), 1e-3)
        class Slow:
            def __reduce__(self):
                time.sleep(0.4)
                return int, ()
        for step in range(1, 10**6):
            model(torch.rand(2, 500)).sum().backward(); time.sleep(0.01); optimizer.step()
            if dist.get_rank() == 0 and step % 5000 == 0:
                torch.save([net.state_dict(), Slow()], "partial.pt")
                os.replace("partial.pt", "weights.pt")
                dist.broadcast(torch.ones(1), 0)
            elif step % 5000 == 0:
                dist.broadcast(torch.ones(1), 0)
    """)
    run = measure(source=source, workers=2, task=ProfileTask(SCHEDULE, patience_s=20)).whole_run
    assert run.checkpoint_s * 5000 == pytest.approx(0.4, rel=0.5)
    assert run.checkpoint_bytes == pytest.approx(500 * 500 * 4, rel=0.01)
    assert not unseen_from(run.unseen)


@pytest.mark.parametrize(
    "leaving",
    [
        "if step: break",
        pytest.param("if step: sys.exit(0)", marks=pytest.mark.slow),
        pytest.param("if step: return", marks=pytest.mark.slow),
        pytest.param("time.sleep(99)", marks=pytest.mark.slow),
    ],
)
def test_a_forced_branch_that_leaves_or_hangs_ends_the_watch_there(sweep, leaving):
    source = script(f"""
        import sys
        def train():
            for step in range(1, 10**6):
                net(torch.rand(2, 4)).sum().backward(); time.sleep(0.01); optimizer.step()
                if step % 5000 == 0:
                    {leaving}
        for fold in range(5):
            try:
                train()
            finally:
                print("PUBLISHED")
    """)
    result = sweep(source=source, task=ProfileTask(SCHEDULE, patience_s=2))
    assert result.status == "failed"
    assert [key.partition(":")[0] for key in result.forcing] == ["train.py"]
    assert "PUBLISHED" not in result.log


@pytest.mark.slow
def test_a_marked_test_does_not_break_a_compiled_graph(measure):
    source = script("""
        def loss_of(batch, step):
            if step % 2 == 0:
                batch = batch + 1
            return net(batch).sum()
        compiled = torch.compile(loss_of, backend="eager", fullgraph=True)
        for step in range(10**6):
            compiled(torch.rand(2, 4), step).backward(); time.sleep(0.01); optimizer.step()
    """)
    assert measure(source=source, task=ProfileTask(SCHEDULE)).whole_run.watched_steps > 8


@pytest.mark.slow
def test_lightnings_validation_of_every_fifth_epoch_is_spread_over_five(measure):
    source = script("""
        import lightning
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__(); self.net = net
            def training_step(self, batch):
                time.sleep(0.05)
                return self.net(batch).sum()
            validation_step = training_step
            def configure_optimizers(self):
                return optimizer
        trainer = lightning.Trainer(check_val_every_n_epoch=5, enable_checkpointing=False, logger=False, max_epochs=9)
        trainer.fit(Model(), DataLoader(Rows(2000), 2), DataLoader(Rows(200), 2))
    """)
    run = measure(source=source, task=ProfileTask(Schedule(2, 16))).whole_run
    assert run.validation_s == pytest.approx(100 * 0.05 / 5000, rel=0.3)


IGNITE = """
    from ignite.engine import Engine, Events
    def train(engine, batch):
        net(batch).sum().backward(); time.sleep(0.02); optimizer.step()
    def evaluate(engine, batch):
        with torch.no_grad():
            net(batch); time.sleep(0.05)
    trainer, evaluator = Engine(train), Engine(evaluate)
    held_out = DataLoader(Rows(200), 2)
    trainer.add_event_handler(Events.EPOCH_COMPLETED(every=10), lambda: evaluator.run(held_out))
    trainer.add_event_handler(Events.COMPLETED, lambda: print("PUBLISHED"))
    trainer.run(DataLoader(Rows(2000), 2), max_epochs={})
"""


@pytest.mark.slow
@pytest.mark.parametrize(("epochs", "validation_s"), [(99, 100 * 0.05 / 10_000), (2, 0)])
def test_ignites_handler_of_every_tenth_epoch_is_spread_over_ten(measure, epochs, validation_s):
    pytest.importorskip("ignite")
    result = measure(source=script(IGNITE.format(epochs)), task=ProfileTask(Schedule(1, 16)))
    assert result.whole_run.validation_s == pytest.approx(validation_s, rel=0.3)
    assert "PUBLISHED" not in result.log
