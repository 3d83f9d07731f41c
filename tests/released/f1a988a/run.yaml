data: {source: table.csv, target: yield}
ensemble: {model: tabular, model_args: {width: 4, depth: 1, thresholds: 4}, size: 2, folds: 2}
objective: {loss: gaussian}
train: {epochs: 4}
checkpoint: {every: 0, keep: 1}
tracking: {uri: none}
