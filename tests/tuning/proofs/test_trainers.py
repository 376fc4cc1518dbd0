"""Hugging Face's and Lightning's loops call the user's code through hooks, which may change the data."""

import pytest

pytestmark = pytest.mark.slow

LIGHTNING = """
import lightning as L

class Rows(Dataset):
    def __init__(self):
        self.rows, self.scale = [torch.rand(4) for _ in range(16)], 1
    def __len__(self):
        return len(self.rows)
    def __getitem__(self, i):
        return self.rows[i] * self.scale + torch.randn(4) * {factor}

class Data(L.LightningDataModule):
    def setup(self, stage):
        self.train_set, self.val_set = random_split(Rows(), [12, 4])
    def collate(self, rows):
        return torch.stack(rows)
    def train_dataloader(self):
        return DataLoader(self.train_set, 4, shuffle=True, collate_fn=self.collate)
    def val_dataloader(self):
        return DataLoader(self.val_set, 4)

class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 1)
    def forward(self, x):
        return self.layer(x)
    def training_step(self, batch):
        self.log("loss", loss := self(batch).mean())
        return loss
    def validation_step(self, batch):
        self.log("val", self(batch).mean())
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

class Hook(L.Callback):
    def on_train_epoch_end(self, trainer, module):
        if trainer.current_epoch == 50:
            {late}

net = Net()
L.Trainer(callbacks=[Hook()], logger=False, enable_checkpointing=False).fit(net, Data())
"""
HUGGING_FACE = """
import tokenizers, transformers as T

words = tokenizers.Tokenizer(tokenizers.models.WordLevel({{"a": 0, "b": 1}}, "a"))
tokenizer = T.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="a")

class Texts(Dataset):
    def __init__(self, texts):
        self.texts, self.longest = texts, 4
    def __len__(self):
        return len(self.texts)
    def __getitem__(self, i):
        item = tokenizer(self.texts[i], truncation=True, max_length=self.longest)
        item["labels"] = i % 2
        return item

class Hook(T.TrainerCallback):
    def on_epoch_end(self, args, state, control, train_dataloader, **more):
        if state.epoch == 50:
            {late}

config = T.BertConfig(vocab_size=2, hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4)
arguments = T.TrainingArguments("out", num_train_epochs=99, use_cpu=True, save_strategy="no")
data = Texts(["a", "b"] * 16)
trainer = T.Trainer(
    T.BertForSequenceClassification(config), arguments, T.DataCollatorWithPadding(tokenizer), data, callbacks=[Hook()]
)
trainer.train()
print(trainer.evaluate(data))
trainer.save_model()
tokenizer.save_pretrained("out")
"""


@pytest.mark.parametrize(
    ("factor", "late", "verdict"),
    [
        ("1", "print(len(trainer.train_dataloader.dataset))", "proved"),
        ("1", "trainer.train_dataloader.dataset.dataset.scale = 2", "unproved"),
        ("1", "trainer.datamodule.train_set.indices.reverse()", "unproved"),
        ("(net.current_epoch > 50)", "pass", "unproved"),
    ],
)
def test_lightning(finding, factor, late, verdict):
    found = finding("num_workers", LIGHTNING.format(factor=factor, late=late))
    assert found.verdict == verdict, found.why


@pytest.mark.parametrize(
    ("late", "verdict"),
    [
        ("print(state.global_step)", "proved"),
        ("train_dataloader.dataset.texts.append('b')", "unproved"),
        ("tokenizer.add_tokens(['c'])", "unproved"),
    ],
)
def test_hugging_face(finding, late, verdict):
    found = finding("num_workers", HUGGING_FACE.format(late=late))
    assert found.verdict == verdict, found.why
