import json
import sys

import numpy as np

x = np.random.default_rng(0).normal(size=(400, 4))
y = x.sum(1) > 0
if sys.argv[1] == "xgboost":
    import xgboost

    sets = [(xgboost.DMatrix(x[part], y[part]), n) for part, n in ((..., "train"), (y, "valid"))]
    scores = {}
    xgboost.train({"objective": "binary:logistic"}, sets[0][0], 20, evals=sets, evals_result=scores)
    held_out = scores["valid"]["logloss"]
else:
    import lightgbm

    train, scores = lightgbm.Dataset(x[:300], y[:300]), {}
    lightgbm.train(
        {"objective": "binary"},
        train,
        20,
        valid_sets=[train, lightgbm.Dataset(x[300:], y[300:])],
        callbacks=[lightgbm.log_evaluation(), lightgbm.record_evaluation(scores)],
    )
    held_out = scores["valid_1"]["binary_logloss"]
with open("scores.json", "w") as file:
    json.dump(held_out, file)
