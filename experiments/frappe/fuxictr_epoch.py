"""Print the seconds of a Frappe epoch in FuxiCTR, for the network that one of our configs names.

    python fuxictr_epoch.py CONFIG

Its wheel has no model zoo, so each model is put together from its layers. Its own loader, optimiser
and training loop run them. The time is the better of those with and without a loader process.
"""

import gzip
import os
import sys
import tempfile
import time
import tomllib

import numpy as np
import torch
from fuxictr.features import FeatureMap
from fuxictr.pytorch import layers
from fuxictr.pytorch.dataloaders.npz_dataloader import NpzDataLoader
from fuxictr.pytorch.models import BaseModel
from torch import nn


class Network(BaseModel):
    def __init__(self, features: FeatureMap, model: dict, folder: str) -> None:
        options = {"verbose": 0, "model_root": folder, "metrics": ["AUC"]}
        super().__init__(features, embedding_regularizer=0.05, **options)
        self.name, rank, fields = model["name"], model["rank"], features.num_fields
        own, dropout = model.get("options", {}), model.get("dropout", 0.0)
        self.embedding = layers.FeatureEmbedding(features, rank)
        self.linear = layers.LogisticRegression(features)
        product = {"nfm": "bi_interaction", "afm": "elementwise_product"}.get(self.name)
        self.pairs = layers.InnerProductInteraction(fields, product or "product_sum")
        if self.name == "afm":
            self.attention = layers.MLP_Block(rank, [own.get("attention", 16)], output_dim=1)
            self.out = nn.Sequential(nn.Dropout(dropout), nn.Linear(rank, 1, bias=False))
        else:
            self.mlp = layers.MLP_Block(
                rank if self.name == "nfm" else fields * rank,
                model["hidden"],
                output_dim=1,
                dropout_rates=dropout,
                batch_norm=model.get("batch_norm", False),
            )
        if self.name == "xdeepfm":
            self.cin = layers.CompressedInteractionNet(fields, own.get("cin", [16, 16]))
        if self.name == "dcnv2":
            self.cross = layers.CrossNetV2(fields * rank, own.get("cross_layers", 2))
            self.out = nn.Linear(fields * rank, 1, bias=False)
        self.compile("adam", "binary_crossentropy", 1e-3)
        self.reset_parameters()
        self._total_steps, self._eval_steps = 0, 10**9
        self._stop_training, self._max_gradient_norm = False, 10.0

    def forward(self, batch: dict) -> dict:
        x = self.get_inputs(batch)
        e = self.embedding(x)
        heads = {
            "afm": lambda: self.out((self.attention(z := self.pairs(e)).softmax(1) * z).sum(1)),
            "nfm": lambda: self.mlp(self.pairs(e)),
            "deepfm": lambda: self.pairs(e) + self.mlp(e.flatten(1)),
            "xdeepfm": lambda: self.cin(e) + self.mlp(e.flatten(1)),
            "dcnv2": lambda: self.out(self.cross(e.flatten(1))) + self.mlp(e.flatten(1)),
        }
        linear = 0 if self.name == "dcnv2" else self.linear(x)  # as in its paper
        return {"y_pred": self.output_activation(linear + heads[self.name]())}


def write_rows(path: str, folder: str) -> FeatureMap:
    with gzip.open(os.path.expandvars(path), "rt") as file:
        table = np.loadtxt((line.replace(":1", "") for line in file), np.int64)
    columns = {f"f{i}": np.unique(c, return_inverse=True)[1] + 1 for i, c in enumerate(table.T[1:])}
    np.savez(folder + "/train.npz", label=(table[:, 0] > 0).astype(np.int64), **columns)
    features = FeatureMap("frappe", folder)
    for name, ids in columns.items():
        spec = {"source": "", "type": "categorical", "padding_idx": 0}
        features.features[name] = spec | {"vocab_size": int(ids.max()) + 1}
    features.labels, features.num_fields = ["label"], len(columns)
    features.set_column_index()
    return features


def epoch_seconds(config: dict, folder: str) -> float:
    features, times = write_rows(config["data"]["train"], folder), []
    network, size = Network(features, config["model"], folder), config["train"]["batch_size"]
    for workers in (1, 0, 1):  # the first also warms up
        loader = NpzDataLoader(features, folder + "/train.npz", size, True, workers)
        began = time.perf_counter()
        network.train_epoch(loader)
        times.append(time.perf_counter() - began)
    return min(times)


if __name__ == "__main__":
    torch.manual_seed(0)
    with open(sys.argv[1], "rb") as file, tempfile.TemporaryDirectory() as scratch:
        print(epoch_seconds(tomllib.load(file), scratch))
