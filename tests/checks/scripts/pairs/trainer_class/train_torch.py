"""Sentiment from an embedding and an LSTM."""

import torch
from reviews import VOCABULARY, load_reviews
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from trainer import Trainer

import torch_side


class SentimentLSTM(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 8, sparse=True)
        self.lstm = nn.LSTM(8, 12, batch_first=True)
        self.head = nn.Linear(12, 1)
        torch_side.init_like_keras(self)
        # Keras's LSTM has one bias, so the second stays at zero.
        self.lstm.bias_hh_l0.requires_grad_(False)

    def forward(self, tokens):
        _, (hidden, _) = self.lstm(self.embedding(tokens))
        return self.head(hidden[-1]).squeeze(-1)


def make_loader(arrays, shuffle):
    return DataLoader(TensorDataset(*map(torch.as_tensor, arrays)), batch_size=32, shuffle=shuffle)


if __name__ == "__main__":
    torch.manual_seed(5)
    train, val = load_reviews()
    train_loader, val_loader = make_loader(train, True), make_loader(val, False)

    model = SentimentLSTM()
    trainable = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch_side.Adam(trainable, lr=0.01, global_clipnorm=0.25)
    trainer = Trainer(model, nn.BCEWithLogitsLoss(), optimizer, patience=3)
    trainer.fit(train_loader, val_loader, epochs=16)
    print("Validation loss:", trainer.evaluate(val_loader))
