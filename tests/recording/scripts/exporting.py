"""Trains with TensorFlow, and exports its training steps and its model. With `load`, it trains what was exported."""

import sys

import keras
import numpy as np
import tensorflow as tf

x = tf.ones((8, 4))
if sys.argv[1:] == ["load"]:
    for name in ("graph", "xla"):
        loaded = tf.saved_model.load(name)
        print(float(loaded.train(x)), float(loaded.signatures["train"](x=x)["output_0"]))
        print([key for key, _ in tf.train.list_variables(f"{name}/variables/variables")])
    exported = tf.saved_model.load("exported")
    print(exported.serve(x).numpy()[0], keras.saving.load_model("model.keras")(x).numpy()[0])
    sys.exit()

keras.utils.set_random_seed(0)
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])


def step(x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(model(x) ** 2)
    for weight, gradient in zip(model.trainable_weights, tape.gradient(loss, model.trainable_weights), strict=True):
        weight.assign_sub(0.01 * gradient)
    return loss


for name in ("graph", "xla"):
    module = tf.Module()
    module.weights = [weight.value for weight in model.weights]
    module.train = tf.function(step, input_signature=[tf.TensorSpec((None, 4))], jit_compile=name == "xla")
    for index in range(10):
        module.train(x)
        if index == 5:
            tf.saved_model.save(module, name, signatures={"train": module.train})

model.compile("sgd", "mse")
model.fit(x, np.ones(8), batch_size=8, epochs=10, verbose=0)
model.save("model.keras")
model.export("exported", verbose=False)
tf.saved_model.save(model, "whole")
