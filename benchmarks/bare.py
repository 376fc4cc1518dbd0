"""A job trained as one would by hand, with none of this package's measuring: what the other benchmarks compare with.

torchrun --nproc-per-node 2 -m benchmarks.bare torch '{"workload": "...", "seconds": 0.5, ...}'
"""

import itertools
import json
import os
import subprocess
import sys
import time
from pkgutil import resolve_name

from orchestrator import Context

WARM_UP_STEPS = 5


def timed(step, agree, settings, workers):
    """Samples a second. `agree` gives every rank the same number."""
    step()
    began = time.perf_counter()
    for _ in range(WARM_UP_STEPS):
        step()
    steps = max(3, round(agree(settings["seconds"] * WARM_UP_STEPS / (time.perf_counter() - began))))
    began = time.perf_counter()
    for _ in range(steps):
        step()
    return steps * settings["batch_per_worker"] * workers / (time.perf_counter() - began)


def build(settings, rank, workers):
    sys.path.append(settings.get("folder", "."))
    size, batch, params = settings.get("model_size"), settings["batch_per_worker"], settings.get("params", {})
    job = resolve_name(settings["workload"])(
        Context(size, batch, params, workers=workers, rank=rank, world_size=workers)
    )
    return job, itertools.chain.from_iterable(itertools.repeat(job.data))


def in_torch(settings):
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    workers = dist.get_world_size()
    job, batches = build(settings, dist.get_rank(), workers)
    model = torch.nn.parallel.DistributedDataParallel(job.model) if workers > 1 else job.model
    optimizer = job.optimizer(model.parameters()) if job.optimizer else torch.optim.SGD(model.parameters(), lr=0.01)

    def step():
        job.loss(model, [torch.as_tensor(part) for part in next(batches)]).backward()
        optimizer.step()
        optimizer.zero_grad()

    def agree(number):
        dist.all_reduce(total := torch.tensor(number))
        return total.item() / workers

    return timed(step, agree, settings, workers)


def in_tensorflow(settings):
    import keras
    import tensorflow as tf

    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    config = json.loads(os.environ["TF_CONFIG"])
    workers = len(config["cluster"]["worker"])
    strategy = tf.distribute.MultiWorkerMirroredStrategy() if workers > 1 else tf.distribute.get_strategy()
    with strategy.scope():
        job, batches = build(settings, config["task"]["index"], workers)
        job.model.compile(job.optimizer or keras.optimizers.SGD(0.01), job.loss)
    model = job.model

    def on_replica(x, y):
        with tf.GradientTape() as tape:
            loss = model.compute_loss(x, y, model(x, training=True))
        model.optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    train = tf.function(lambda x, y: strategy.run(on_replica, (x, y)))

    def agree(number):
        return float(strategy.reduce("MEAN", strategy.run(lambda: tf.constant(number)), None))

    return timed(lambda: train(*next(batches)), agree, settings, workers)


def launch(framework, settings, workers):
    """Under `torchrun`, or as plain TensorFlow processes. Returns samples a second."""
    from tests.ray_head import free_port

    command, env = ["-m", "benchmarks.bare", framework, json.dumps(settings)], os.environ | {"OMP_NUM_THREADS": "1"}
    if framework == "torch":
        torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={workers}", f"--master-port={free_port()}"]
        commands = [([sys.executable, *torchrun, *command], env)]
    else:
        cluster = {"worker": [f"127.0.0.1:{free_port()}" for _ in range(workers)]}
        tasks = [{"cluster": cluster, "task": {"type": "worker", "index": index}} for index in range(workers)]
        commands = [([sys.executable, *command], env | {"TF_CONFIG": json.dumps(task)}) for task in tasks]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    outputs = [process.communicate() for process in [subprocess.Popen(c, env=e, **pipes) for c, e in commands]]
    if not outputs[0][0].split():
        raise RuntimeError(outputs[0][1])
    return min(map(float, outputs[0][0].split()))


if __name__ == "__main__":
    rate = {"torch": in_torch, "tensorflow": in_tensorflow}[sys.argv[1]](json.loads(sys.argv[2]))
    sys.stdout.write(f"{rate}\n")
