"""Writes ranker.pt2."""

import torch

torch.export.save(torch.export.export(torch.nn.Linear(4, 1), (torch.rand(8, 4),)), "ranker.pt2")
