"""The transformer in Keras."""

from typing import Any

import keras
from keras import layers, ops

from orchestrator.job import Context, KerasJob
from orchestrator.workloads import settings_for
from orchestrator.workloads.keras_parts import class_loss, feed
from orchestrator.workloads.params import Settings
from orchestrator.workloads.transformer.data import EMBEDDING_STD, LEARNING_RATE, count_tokens, heads, sequences


class Embeddings(keras.Layer):
    """Called twice: on tokens, and on the last activations, whose logits come from the same table."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.tokens, self.positions = (
            self.add_weight((rows, settings.size), keras.initializers.RandomNormal(stddev=EMBEDDING_STD))
            for rows in (settings.vocabulary, settings.sequence_length)
        )

    def call(self, x: Any, to_logits: bool = False) -> Any:
        if to_logits:
            return ops.einsum("bsw,vw->bsv", x, self.tokens)
        return ops.take(self.tokens, x, axis=0) + self.positions


class CausalAttention(keras.Layer):
    def __init__(self, length: int, width: int) -> None:
        super().__init__()
        self.length, self.width, self.heads = length, width, heads(width)

    def call(self, x: Any) -> Any:
        parts = ops.reshape(x, (-1, self.length, 3, self.heads, self.width // self.heads))
        attended = ops.dot_product_attention(*ops.unstack(parts, axis=2), is_causal=True)
        return ops.reshape(attended, (-1, self.length, self.width))

    def compute_output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], self.width)


def norm(x: Any) -> Any:
    return layers.LayerNormalization(epsilon=1e-5)(x)


def block(x: Any, length: int, width: int) -> Any:
    attended = CausalAttention(length, width)(layers.Dense(3 * width)(norm(x)))
    x = layers.Add()([x, layers.Dense(width)(attended)])
    hidden = layers.Dense(4 * width, activation="gelu")(norm(x))
    return layers.Add()([x, layers.Dense(width)(hidden)])


def build(ctx: Context) -> KerasJob:
    settings = settings_for("transformer", ctx)
    tokens, embeddings = keras.Input((settings.sequence_length,), dtype="int64"), Embeddings(settings)
    x = embeddings(tokens)
    for _ in range(settings.depth):
        x = block(x, settings.sequence_length, settings.size)
    return KerasJob(
        model=keras.Model(tokens, embeddings(norm(x), to_logits=True)),
        data=feed(sequences(settings, ctx), settings),
        loss=class_loss(),
        optimizer=keras.optimizers.Adam(LEARNING_RATE, epsilon=1e-8),
        count=count_tokens,
        unit="tokens",
    )
