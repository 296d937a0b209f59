"""A user's model. Its first feature can ask for trouble."""

import os
import time

import torch

RAISE, CRASH, SLEEP = -1001, -1002, -1003


class Ranker(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.top = torch.nn.Embedding(50, 4), torch.nn.Linear(7, 2)

    def forward(self, features, ids):
        wishes = features[:, 0].tolist()
        if RAISE in wishes:
            raise ValueError("asked to fail")
        if CRASH in wishes:
            os._exit(1)
        if SLEEP in wishes:
            time.sleep(float(features[0, 1]))
        return {"score": self.top(torch.cat([features, self.table(ids)], 1)), "next": ids + 1}


def inputs(size, *first):
    features = torch.rand(size, 3)
    features[0, : len(first)] = torch.tensor(first)
    return features, torch.randint(50, (size,))


def build():
    torch.manual_seed(1)
    return Ranker(), inputs(4)
